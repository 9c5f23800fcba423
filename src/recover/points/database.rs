//! The owner, rights and settings of a database itself, which a copy needs to behave as its source does.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::name::{literal, quote};
use crate::postgres::Session;

#[derive(Clone, Serialize, Deserialize)]
pub struct DatabaseSettings {
    database: String,
    owner: String,
    connection_limit: i32,
    grants: Vec<Grant>,
    settings: Vec<Setting>,
}

/// No role stands for PUBLIC.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Grant {
    role: Option<String>,
    privilege: String,
    is_grantable: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Setting {
    role: Option<String>,
    name: String,
    values: Vec<String>,
}

pub struct Difference {
    /// For people. It has no value of a setting, which may be a secret.
    pub what: String,
    /// Makes the target the same.
    pub sql: String,
    /// The target has what any new database has, so nobody chose otherwise.
    pub is_default: bool,
}

impl DatabaseSettings {
    pub fn read(session: &Session) -> Result<Self> {
        session.json(include_str!("../../../sql/database_settings.sql"), &[])
    }

    /// What only the target sets, or grants to a role by name, is the operator's and stays.
    pub fn differences(&self, target: &Self) -> Vec<Difference> {
        let (database, mut found) = (quote(&target.database), Vec::new());
        let mut add = |what, sql, is_default| found.push(Difference { what, sql, is_default });
        if self.owner != target.owner {
            let sql = format!("alter database {database} owner to {}", quote(&self.owner));
            add(format!("its owner {}", self.owner), sql, false);
        }
        if self.connection_limit != target.connection_limit && target.connection_limit < 0 {
            let sql = format!("alter database {database} connection limit {}", self.connection_limit);
            add("its connection limit".into(), sql, false);
        }
        for Grant { role, privilege, is_grantable } in self.grants.iter().filter(|grant| !target.grants.contains(grant))
        {
            let (to, option) =
                (role.as_deref().map_or("public".into(), quote), if *is_grantable { " with grant option" } else { "" });
            add(
                format!("the grant of {privilege} to {to}"),
                format!("grant {privilege} on database {database} to {to}{option}"),
                false,
            );
        }
        for Grant { privilege, .. } in
            target.grants.iter().filter(|grant| grant.role.is_none() && !self.grants.contains(grant))
        {
            let sql = format!("revoke {privilege} on database {database} from public");
            add(format!("the revocation of {privilege} from PUBLIC"), sql, true);
        }
        for Setting { role, name, values } in self.settings.iter().filter(|setting| !target.settings.contains(setting))
        {
            let (whose, holder) = match role {
                Some(role) => (format!(" for {role}"), format!("role {} in database {database}", quote(role))),
                None => (String::new(), format!("database {database}")),
            };
            let values: Vec<_> = values.iter().map(|value| literal(value)).collect();
            // With a library that its server lacks, nobody could connect to the target.
            let loads = values.iter().filter(|value| name == "session_preload_libraries" && *value != "E''");
            let loads: String = loads.map(|library| format!("load {library}; ")).collect();
            let sql = format!("{loads}alter {holder} set {} to {}", quote(name), values.join(", "));
            let is_unset = !target.settings.iter().any(|own| (&own.role, &own.name) == (role, name));
            add(format!("the setting {name}{whose}"), sql, is_unset);
        }
        found
    }
}
