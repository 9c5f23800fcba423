//! The SQL that installs and upgrades the `walback` schema, which `init` runs or prints for an administrator.
//!
//! `sql/schema` is one script that leads to [`SCHEMA_VERSION`] from nothing and from every earlier version, in one
//! transaction. The application's event triggers run on meanwhile, and an error in one is a gap. So:
//!
//! - Functions are replaced, which holds up only a command that would come to depend on one. So those that a trigger
//!   makes something depend on are made only if they are missing, as views and types are.
//! - A trigger that is under way may call new functions from an old one. Keep the arguments and the meaning of those
//!   that the last release calls.

use super::checks::{Installation, SCHEMA_VERSION, Server};
use super::scope::Exclusions;
use crate::error::{Code, Error, Result};
use crate::model::sql::{Sql, literal, quote, sql};
use crate::postgres::{PIN_SETTINGS, Session};

const SCHEMA: &str = concat!(
    include_str!("../../sql/schema/signing.sql"),
    include_str!("../../sql/schema/tables.sql"),
    include_str!("../../sql/schema/protection.sql"),
    include_str!("../../sql/schema/attribution.sql"),
    include_str!("../../sql/schema/objects.sql"),
    include_str!("../../sql/schema/others.sql"),
    include_str!("../../sql/schema/accounts.sql"),
    include_str!("../../sql/schema/rows.sql"),
    include_str!("../../sql/schema/statements.sql"),
    include_str!("../../sql/schema/effects.sql"),
    include_str!("../../sql/schema/triggers.sql"),
    include_str!("../../sql/schema/rights.sql")
);

/// Two that replaced the same function at once would fail. The bytes spell "wbinstal".
const TURN: i64 = 0x77_62_69_6e_73_74_61_6c;

const PROGRESS: &str = include_str!("../../sql/progress.sql");

/// A restored dump of the schema alone has none.
pub const REQUIRE_SECRET: &str =
    "do $$ begin if walback.current_secret() is null then refresh materialized view walback.secret; end if; end $$;";

/// A function that is replaced under a running event trigger can make that fail. Each trigger begins by reading the secret, which
/// this locks and leaves as it is. The application waits meanwhile, so a long transaction is not waited for.
const AWAIT_TRIGGERS: &str = "do $$ declare usual text := current_setting('lock_timeout'); begin
  set local lock_timeout = '500ms';
  refresh materialized view walback.secret;
  perform set_config('lock_timeout', usual, true);
exception when lock_not_available then
  null;
end $$;";

/// The roles of `--source` and of `--apply-url`.
pub struct Roles<'a> {
    pub source: &'a str,
    pub apply: Option<&'a str>,
}

/// Keeps the event triggers from reporting what follows.
fn silence() -> Sql {
    sql!("{REQUIRE_SECRET}\ndo $$ begin perform walback.silence(); end $$;", REQUIRE_SECRET)
}

/// What brings the schema to today's version. It checks the version again, since a printed script may be run much later.
fn definitions(server: &Server) -> Sql {
    let guard = sql!(
        "do $$ begin
  perform pg_advisory_xact_lock({TURN});
  if to_regproc('walback.version') is not null then
    if walback.version() > {SCHEMA_VERSION} then raise exception 'a newer walback protects this database'; end if;
  end if;
end $$;
",
        TURN,
        SCHEMA_VERSION
    );
    if server.schema_version == Some(SCHEMA_VERSION) {
        return guard;
    }
    sql!(
        "{guard}set local client_min_messages = warning;
{}
{SCHEMA}",
        if server.installed() { sql!("{}\n{AWAIT_TRIGGERS}", silence(), AWAIT_TRIGGERS) } else { Sql::new() },
        guard,
        SCHEMA
    )
}

fn statements(server: &Server, installation: &Installation, exclusions: &Exclusions, roles: &Roles) -> Result<Sql> {
    let body = sql!("select {}::jsonb", literal(&serde_json::to_string(installation)?));
    let source = quote(roles.source);
    let grants = (!server.superuser).then(|| {
        sql!(
            "grant execute on all functions in schema walback to {source};
grant select on walback.secret, walback.units to {source};
",
            source
        )
    });
    let applier =
        roles.apply.map(|role| sql!(
            "grant execute on function walback.as_replica, walback.relay to {0};\n{PROGRESS}alter view walback.progress owner to {0};\n",
            quote(role),
            PROGRESS
        ));
    Ok(sql!(
        "{}
{}
do $$ begin perform walback.adopt_identities(); end $$;
create or replace function walback.settings() returns jsonb language sql as {};
select walback.follow_exclusions({});
{}{}{}",
        definitions(server),
        silence(),
        literal(&body),
        literal(&serde_json::to_string(exclusions)?),
        include_str!("../../sql/attach.sql"),
        grants.unwrap_or_default(),
        applier.unwrap_or_default()
    ))
}

/// Inside the caller's transaction. What an administrator has installed can only be checked.
pub fn run(
    session: &Session,
    server: &Server,
    wanted: &Installation,
    exclusions: &Exclusions,
    roles: &Roles,
) -> Result<()> {
    let for_admin = |detail: String| {
        Error::failed(Code::MissingRight, format!("the role {} cannot install this", server.role))
            .detail(detail)
            .hint("print the script with the same `walback init` and --sql, have an administrator run it, and run `init` again")
    };
    let lets_in = || {
        let included: Vec<_> =
            exclusions.iter().filter(|(_, pattern)| pattern.is_none()).map(|(table, _)| *table).collect();
        session.value::<bool>(
            "select exists (select from unnest($1::oid[]) t where walback.table_note(t) ? 'pattern')",
            &[&included],
        )
    };
    let done = match server.installation(session)? {
        Some(_) if !server.owns_schema && server.is_outdated() => {
            return Err(for_admin("another role installed walback, and its schema must be upgraded".into()));
        }
        Some(found) if !server.owns_schema && (found != *wanted || lets_in()?) => {
            return Err(for_admin(
                "another role installed walback, with another choice of slot, plugin or tables".into(),
            ));
        }
        Some(_) if !server.owns_schema && server.is_damaged() => {
            return Err(for_admin("an event trigger or a publication is missing or disabled".into()));
        }
        Some(_) if !server.owns_schema => session.run(REQUIRE_SECRET),
        _ => session.run(&statements(server, wanted, exclusions, roles)?),
    };
    done.map_err(|error| if error.is_state("42501") { for_admin(error.problem.detail) } else { error })
}

pub fn script(server: &Server, installation: &Installation, exclusions: &Exclusions, roles: &Roles) -> Result<String> {
    let guard = sql!(
        "begin if current_database() <> {} then raise exception 'this script was made for another database'; end if; end",
        literal(&server.database)
    );
    Ok(format!(
        "-- Installs or upgrades walback's schema, publications and event triggers. Run it as a superuser, with psql.
-- It changes no table. Afterwards run the same `walback init` without --sql: that makes the slot and protects the tables.
-- The role of --source also needs REPLICATION and the right to read them; docs/roles.md lists the rest.
{PIN_SETTINGS}begin;
set local lock_timeout = '5s';
do {};
{}commit;
",
        literal(&guard),
        statements(server, installation, exclusions, roles)?
    ))
}
