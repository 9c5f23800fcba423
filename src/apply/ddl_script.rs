//! Runs the statements that change the schema.

use super::stage::Stage;
use crate::ddl::{Script, Server, Statement};
use crate::error::{Code, Error, Kind, Result};
use crate::model::ObjectId;
use crate::model::run_as::RunAs;
use crate::model::session_settings::{PINNED_TIMES, USERS_TIMES};
use crate::model::sql::Sql;
use crate::postgres::Session;

/// What the statements must know of the server and its roles.
pub fn roles(session: &Session) -> Result<Server> {
    session.json(
        "select json_build_object('version', current_setting('server_version_num')::int,
           'database', current_database(), 'is_superuser', current_setting('is_superuser')::bool,
           'roles', (select json_object_agg(oid, rolname) from pg_roles),
           'superusers', array(select rolname from pg_roles where rolsuper),
           'default_grantees', array(select distinct rolname from pg_default_acl, aclexplode(defaclacl) a
             join pg_roles r on r.oid in (a.grantee, a.grantor) where defaclrole = current_user::regrole))::text",
        &[],
    )
}

/// A statement that the server rejects is a refusal: its transaction changes nothing.
pub fn run_ddl(session: &Session, sql: &Sql) -> Result<()> {
    RunAs::equip(session, sql)?;
    session.run(sql).map_err(|error| match error.kind {
        Kind::Failed if ["0A", "22", "23", "2B", "3F", "42", "54", "55"].iter().any(|class| error.is_state(class)) => {
            let statement: String = RunAs::inner(
                sql.trim_start_matches(USERS_TIMES).trim_end_matches(PINNED_TIMES).trim_matches([';', '\n']),
            )
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
            .chars()
            .take(300)
            .collect();
            Error::refused(Code::SchemaRejected, "the database rejects a step of the undo")
                .detail(format!("{}; in: {statement}", error.problem.detail))
                .hint(match error.is_state("42501") {
                    true => &error.problem.hint,
                    false => "mend the rows or objects that it names, or select the later work that is in the way too",
                })
        }
        _ => error,
    })
}

impl Stage {
    /// The statements before the rows that this stage needs, then those that find the rows again if they have moved.
    pub fn opening_sql(&self, script: &Script) -> Vec<Sql> {
        let is_written = |statement: &&Statement| {
            statement.makes_room_in.is_none_or(|table| self.active().any(|staged| staged.shape.oid == table.1))
        };
        let moved = self.active().filter(|table| {
            script.moves.contains(&ObjectId::relation(table.shape.oid))
                || !script.moves.is_empty()
                    && table.shape.column_plans.iter().any(|column_plan| column_plan.cast.is_some())
        });
        let relocations = moved
            .filter(|table| table.updates.len() + table.deletes.len() > 0 && !table.is_direct())
            .map(|table| table.relocate_sql());
        script.before.iter().filter(is_written).map(|statement| statement.sql.clone()).chain(relocations).collect()
    }
}

/// Needs an open transaction.
pub fn run_all(session: &Session, statements: impl IntoIterator<Item = impl Into<Sql>>) -> Result<()> {
    session.with_users_path(|| statements.into_iter().try_for_each(|sql| run_ddl(session, &sql.into())))
}
