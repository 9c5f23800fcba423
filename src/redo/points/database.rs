//! The owner, rights and settings of a database itself, which a copy needs to behave as its source does.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::Result;
use crate::model::sql::{Joined, Sql, literal, quote, sql};
use crate::postgres::Session;

const OWNER: &str = "its owner";
const LIMIT: &str = "its connection limit";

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
    privilege: Sql,
    is_grantable: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Setting {
    role: Option<String>,
    name: String,
    values: Vec<String>,
}

/// A hash of each aspect of a database, by words for people. Those have no value of a setting, which may be a secret.
pub type Aspects = BTreeMap<String, String>;

impl Grant {
    fn grantee(&self) -> Sql {
        self.role.as_deref().map_or("PUBLIC".into(), quote)
    }

    fn aspect(&self) -> String {
        format!("the {} right of {}", self.privilege, self.grantee())
    }
}

impl Setting {
    fn aspect(&self) -> String {
        format!("the setting {}{}", self.name, self.role.as_ref().map_or(String::new(), |role| format!(" for {role}")))
    }

    fn statement(&self, database: &Sql) -> Sql {
        let holder = match &self.role {
            Some(role) => sql!("role {} in database {database}", quote(role), database),
            None => sql!("database {database}", database),
        };
        let values: Vec<_> = self.values.iter().map(|value| literal(value)).collect();
        // With a library that its server lacks, nobody could connect to the target.
        let loads = values.iter().filter(|value| self.name == "session_preload_libraries" && *value != "E''");
        let loads: Sql = loads.map(|library| sql!("load {library}; ", library)).collect();
        sql!("{loads}alter {holder} set {} to {}", quote(&self.name), values.joined(", "), loads, holder)
    }
}

impl DatabaseSettings {
    pub fn read(session: &Session) -> Result<Self> {
        session.json(include_str!("../../../sql/database_settings.sql"), &[])
    }

    /// The schemas of the database's own.
    pub fn search_path(&self) -> Vec<String> {
        let own = self.settings.iter().find(|setting| setting.role.is_none() && setting.name == "search_path");
        own.map_or(vec!["public".to_owned()], |own| {
            own.values.iter().filter(|name| *name != "$user").cloned().collect()
        })
    }

    pub fn aspects(&self) -> Aspects {
        let mut all = vec![(OWNER.into(), self.owner.clone()), (LIMIT.into(), self.connection_limit.to_string())];
        all.extend(self.grants.iter().map(|grant| (grant.aspect(), grant.is_grantable.to_string())));
        all.extend(self.settings.iter().map(|setting| (setting.aspect(), setting.values.join("\0"))));
        all.into_iter().map(|(aspect, value)| (aspect, format!("{:x}", xxh3_64(value.as_bytes())))).collect()
    }

    /// Each aspect that a restore must give the target, with the statement for it. What only the target sets, or grants
    /// to a role by name, is the operator's and stays.
    pub fn statements_for(&self, target: &Self) -> Vec<(String, Sql)> {
        let database = quote(&target.database);
        let mut found = Vec::new();
        if self.owner != target.owner {
            found.push((OWNER.into(), sql!("alter database {database} owner to {}", quote(&self.owner), database)));
        }
        if self.connection_limit != target.connection_limit && target.connection_limit < 0 {
            found.push((
                LIMIT.into(),
                sql!("alter database {database} connection limit {}", self.connection_limit, database),
            ));
        }
        for grant in self.grants.iter().filter(|grant| !target.grants.contains(grant)) {
            let option = if grant.is_grantable { " with grant option" } else { "" };
            found.push((
                grant.aspect(),
                sql!(
                    "grant {} on database {database} to {}{option}",
                    grant.privilege,
                    grant.grantee(),
                    database,
                    option
                ),
            ));
        }
        for grant in self.revoked_from_public(target) {
            found.push((
                grant.aspect(),
                sql!("revoke {} on database {database} from public", grant.privilege, database),
            ));
        }
        for setting in self.settings.iter().filter(|setting| !target.settings.contains(setting)) {
            found.push((setting.aspect(), setting.statement(&database)));
        }
        found
    }

    fn revoked_from_public<'a>(&self, target: &'a Self) -> impl Iterator<Item = &'a Grant> {
        target.grants.iter().filter(|grant| grant.role.is_none() && !self.grants.contains(grant))
    }

    /// The aspects in which a copy differs, and not by the operator's choice: it is still as any new database is, or the
    /// source has changed since it was `copied`.
    pub fn lacked_by(&self, target: &Self, copied: Option<&Aspects>) -> BTreeSet<String> {
        let own = self.aspects();
        let theirs = target.aspects();
        let mut lacked: BTreeSet<_> = self.revoked_from_public(target).map(Grant::aspect).collect();
        lacked.extend(self.settings.iter().map(Setting::aspect).filter(|aspect| !theirs.contains_key(aspect)));
        if let Some(copied) = copied {
            let is_news =
                |aspect: &&String| own.get(*aspect) != copied.get(*aspect) && own.get(*aspect) != theirs.get(*aspect);
            lacked.extend(own.keys().chain(copied.keys()).filter(is_news).cloned());
        }
        lacked
    }
}
