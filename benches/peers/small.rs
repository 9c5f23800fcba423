//! Undos of a few rows: among many later changes, and in a large database beside a point-in-time restore.

use crate::measure::*;
use crate::rescue::{self, Archiving};
use crate::support::{Db, Walback, big_table, server, setting};
use crate::undo::digest;

/// Each transaction updates ten of the rows that are not damaged.
const TRAFFIC: &str = "create procedure traffic(changes int) language plpgsql as $$
  declare first int;
  begin for n in 1..changes / 10 loop
    first := 1001 + random() * 98000; update big set a = a + 1 where id between first and first + 9; commit;
  end loop; end $$";

pub fn among_others() {
    let cluster = server("synchronous_commit = off\nmax_wal_size = 1GB");
    let measure = |changes: u64| {
        let db = Db::create(&cluster, &format!("live{changes}"), &format!("{}; {TRAFFIC}", big_table(100_000)));
        let walback = Walback::protect(&db);
        let damage =
            |round| db.commit(&format!("update big set b = 'gone' where (id - 1) / 10 = {round} and id <= 1000"));
        let xids: Vec<_> = (0..5).map(damage).collect();
        db.psql(&format!("call traffic({changes}); vacuum analyze big"));
        drained(&walback);
        let mut undos = Readings::default();
        xids.iter().for_each(|xid| undos.time(|| _ = walback.undo(&["--xid", xid]).exits(0)));
        assert_eq!(db.psql("select count(*) from big where b <> md5(id::text)"), "0");
        undos.print(&format!("undo of 10 rows after {changes} changes to others"), "s");
        undos.median()
    };
    let changes = setting("CHANGES", 10_000_000);
    let (few, many) = (measure(changes / 100), measure(changes));
    at_most("ratio", many / few, 2.0);
}

/// The damaged table has a tenth of the data. The rest is in a table of wide rows, which takes less long to make.
pub fn against_a_restore() {
    let cluster = server(rescue::SETTINGS);
    let megabytes = setting("DATABASE_MB", 10_000);
    let filler = format!(
        "create table document (id int primary key, body text); alter table document alter body set storage plain;
         insert into document select n, repeat(md5(n::text), 60) from generate_series(1, {}) n",
        megabytes * 440
    );
    let db = Db::create(&cluster, "live", &format!("{}; {filler}", big_table(megabytes * 800)));
    let (walback, sound) = (Walback::protect(&db), digest(&db));
    db.psql("vacuum analyze");
    let archiving = Archiving::new(&cluster, &db);
    archiving.back_up();
    let rows = format!("id in (select generate_series(1, {}, {}))", megabytes * 800, megabytes * 800 / 1000);
    let damage = || {
        let xid = db.commit(&format!("update big set b = 'gone' where {rows}"));
        archiving.flush();
        drained(&walback);
        xid
    };
    let (mut own, mut floor) = (Readings::default(), Readings::default());
    for _ in 0..rounds() {
        let xid = damage();
        own.time(|| _ = walback.undo(&["--xid", &xid]).exits(0));
        assert_eq!(digest(&db), sound);
        let xid = damage();
        floor.time(|| archiving.merge_by_hand(&xid, &rows));
        assert_eq!(digest(&db), sound);
    }
    println!("1000 damaged rows in a database of {}", db.psql("select pg_size_pretty(pg_database_size('live'))"));
    floor.print("point-in-time restore and merge by hand", "s");
    own.print("walback undo --execute", "s");
    println!("  the undo is {:.0} times as fast", floor.median() / own.median());
}
