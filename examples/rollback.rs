//! Proves that a migration can be taken back: `cargo run --example rollback --features testcontainers`.
//! In your own project this is the body of a `#[test]`.

use walback::containers::{Error, Sandbox};

fn main() -> Result<(), Error> {
    let db = Sandbox::start()?;
    db.execute("create table customer (id int primary key, email text, visits int)")?;
    db.execute("insert into customer values (1, 'ada@example.com', 0)")?;

    let migration = db.migrate("alter table customer drop column email")?;
    db.execute("update customer set visits = 1")?;
    db.undo(migration)?;

    let rows = db.query("select email, visits from customer")?;
    assert_eq!(rows, [[Some("ada@example.com".into()), Some("1".into())]]);
    Ok(())
}
