//! Looks for schema changes where no event trigger reports them.
//!
//! It journals all definitions whenever the catalog has moved. The journal makes a gap of any difference in a
//! protected table's rows, back to the last position at which there was none, and remembers any other as unseen.

use crate::error::Result;
use crate::postgres::Session;

const DIGEST: &str = "select pg_current_wal_insert_lsn()::text, coalesce(sum(hashtext(part)), 0) from (
  select t::text from walback.user_tables t
  union all select concat(xmin, ctid) from pg_attribute where attnum > 0 and attrelid in (select oid from walback.user_tables)
  union all select concat(inhrelid, inhparent) from pg_inherits where inhrelid in (select oid from walback.user_tables)
  union all select concat(xmin, indexrelid) from pg_index where indrelid in (select oid from walback.user_tables)
  union all select concat(xmin, oid) from pg_constraint where conrelid in (select oid from walback.user_tables)
  union all select concat(y.xmin, n.xmin) from pg_type y join pg_namespace n on n.oid = typnamespace
            where typrelid in (select oid from walback.user_tables)
  union all select concat(xmin, oid) from pg_publication_rel
  union all select concat(xmin, oid) from pg_enum
  union all select concat(xmin, oid) from pg_class where relpersistence <> 't' and relkind <> 't' and oid >= 16384
  union all select concat(xmin, oid) from pg_namespace where nspname !~ '^pg_'
  union all select concat(p.xmin, p.oid) from pg_proc p join pg_namespace n on n.oid = pronamespace where p.oid >= 16384 and nspname !~ '^pg_'
  union all select concat(xmin, oid) from pg_type where typtype in ('e', 'd', 'r') and oid >= 16384
  union all select concat(xmin, oid) from pg_constraint where contypid >= 16384
  union all select concat(xmin, oid) from pg_attrdef where adrelid in (select oid from walback.user_tables)
  union all select concat(xmin, oid) from pg_rewrite where oid >= 16384
  union all select concat(xmin, oid) from pg_trigger
  union all select concat(xmin, oid) from pg_policy
  union all select concat(xmin, oid) from pg_statistic_ext
  union all select concat(xmin, oid) from pg_extension
  union all select concat(xmin, seqrelid) from pg_sequence
  union all select concat(xmin, objoid) from pg_description where objoid >= 16384) parts(part)";

/// The catalog's last digest, and a position at which it had that.
#[derive(Default)]
pub struct Survey(Option<(i64, String)>);

impl Survey {
    pub fn take(&mut self, session: &Session) -> Result<()> {
        let row = session.row(DIGEST, &[])?;
        let (digest, as_before) = self.0.clone().unzip();
        if digest != Some(row.get(1)) {
            session.execute("select walback.announce($1::text::pg_lsn)", &[&as_before])?;
        }
        self.0 = Some((row.get(1), row.get(0)));
        Ok(())
    }
}
