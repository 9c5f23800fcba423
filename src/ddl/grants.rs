//! The statements for privileges: an object's own, the default ones, and those on what has no description of its own.

use std::collections::BTreeMap;

use super::facets::Facets;
use super::script::Builder;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{Object, ObjectKind as Kind};

/// Each privilege as its grantor, grantee and name, with whether it can be passed on. The owner's grants come first.
fn grants(facets: &Facets) -> BTreeMap<(bool, &str, &str, &str), bool> {
    let entries = facets.iter().filter_map(|(name, passes)| {
        let mut words = name.strip_prefix("grant ")?.splitn(3, ' ');
        let grantee = words.next()?;
        let grantor = words.next()?;
        let privilege = words.next()?;
        Some(((grantor != "o", grantor, grantee, privilege), passes == "true"))
    });
    entries.collect()
}

impl Builder<'_> {
    /// What a new object of this kind lets its owner and everyone do.
    fn usual_grants(&self, object: &Object) -> Facets {
        let table = "SELECT INSERT UPDATE DELETE TRUNCATE REFERENCES TRIGGER MAINTAIN";
        let (own, public) = match object.kind {
            Kind::Table | Kind::View | Kind::MaterializedView => (table, ""),
            Kind::Sequence | Kind::Identity => ("SELECT UPDATE USAGE", ""),
            Kind::Schema => ("USAGE CREATE", ""),
            Kind::Function => ("EXECUTE", "EXECUTE"),
            Kind::Enum | Kind::Domain | Kind::Type => ("USAGE", "USAGE"),
            Kind::Other => match object.text("noun") {
                "aggregate" => ("EXECUTE", "EXECUTE"),
                "type" | "language" => ("USAGE", "USAGE"),
                "server" | "foreign data wrapper" => ("USAGE", ""),
                _ => ("", ""),
            },
            _ => ("", ""),
        };
        let known = |privilege: &&str| *privilege != "MAINTAIN" || self.server.version >= 170_000;
        let listed = [("o", own), ("0", public)].into_iter().flat_map(|(grantee, list)| {
            list.split_whitespace().filter(known).map(move |privilege| (grantee, privilege))
        });
        listed.map(|(grantee, privilege)| (format!("grant {grantee} o {privilege}"), "false".into())).collect()
    }

    pub fn privileges(&mut self, wanted: &Object, mut had: Facets, is_new: bool) {
        let lineage = wanted.id;
        let (columns, on) = match wanted.kind {
            Kind::Column | Kind::ViewColumn => {
                (sql!(" ({})", self.bare(lineage)), sql!("table {}", self.holder(lineage)))
            }
            Kind::Table | Kind::View | Kind::MaterializedView => (Sql::new(), sql!("table {}", self.name(lineage))),
            Kind::Other if wanted.text("noun") == "server" => (Sql::new(), sql!("foreign {}", self.reference(lineage))),
            Kind::Other if wanted.text("noun") == "aggregate" => {
                (Sql::new(), sql!("routine {}{}", self.name(lineage), wanted.sql("arguments").replace("(*)", "()")))
            }
            _ => (Sql::new(), self.reference(lineage)),
        };
        if is_new && wanted.kind != Kind::Column {
            had = self.usual_grants(wanted);
        }
        if is_new && wanted.kind != Kind::Column && !had.is_empty() && !self.server.default_grantees.is_empty() {
            let others: Vec<_> = self.server.default_grantees.iter().map(|role| quote(role)).collect();
            let owner = self.role(wanted, "o");
            self.push(sql!("revoke all on {on} from public, {owner}, {}", others.joined(", "), on, owner));
            had.clear();
        }
        let had = grants(&had);
        let wants = grants(&wanted.facets);
        let revokes = had.iter().rev().filter(|(key, passes)| wants.get(*key).is_none_or(|wants| **passes && !wants));
        // The rights of the role that is becoming the owner have just merged with the owner's.
        let revokes: Vec<_> =
            revokes.filter(|(key, _)| wanted.facet("owner") != Some(key.2)).map(|(key, _)| (*key, None)).collect();
        let adds = wants
            .iter()
            .filter(|(key, passes)| had.get(*key) != Some(*passes))
            .map(|(key, passes)| (*key, Some(*passes)));
        let any_revoked = !revokes.is_empty();
        let changes: Vec<_> = revokes.into_iter().chain(adds).collect();
        for group in changes.chunk_by(|(a, how), (b, other)| (a.1, a.2, how) == (b.1, b.2, other)) {
            let ((by_other, grantor, grantee, _), how) = group[0];
            let list = group
                .iter()
                .map(|(key, _)| sql!("{}{columns}", Sql::trusted(key.3.to_lowercase()), columns))
                .joined(", ");
            let grantee = self.role(wanted, grantee);
            let sql = match how {
                None => sql!("revoke {list} on {on} from {grantee}", list, on, grantee),
                Some(passes) => {
                    sql!(
                        "grant {list} on {on} to {grantee}{}",
                        if passes { " with grant option" } else { "" },
                        list,
                        on,
                        grantee
                    )
                }
            };
            let sql = if by_other {
                sql!("set local role {};\n{sql};\nreset role", self.role(wanted, grantor), sql)
            } else {
                sql
            };
            self.push(sql);
        }
        // Revoking a privilege on a table revokes it on each column too.
        if any_revoked && wanted.unit == lineage {
            for column in self
                .wanted_schema
                .within(lineage)
                .into_iter()
                .filter(|part| matches!(part.kind, Kind::Column | Kind::ViewColumn))
            {
                self.privileges(column, Facets::new(), false);
            }
        }
    }

    /// For the facet `right GRANTEE PRIVILEGE TARGET`. Its value is whether the right can be passed on, or `revoked` if
    /// it is one that the grantee would usually have.
    pub fn extra_right(&mut self, wanted: &Object, facet: &str, had: Option<&str>) -> Vec<Sql> {
        let words: Vec<&str> = facet.splitn(4, ' ').collect();
        let [_, grantee, privilege, target] = words[..] else { return Vec::new() };
        let grantee = self.role(wanted, grantee);
        let privilege = Sql::trusted(privilege.to_lowercase());
        let name = self.name(wanted.id);
        let (prefix, what) = match target.split(' ').collect::<Vec<_>>()[..] {
            ["default", role, kind] => {
                let schema = if wanted.kind == Kind::Schema { sql!(" in schema {name}", name) } else { Sql::new() };
                let kinds = [("r", "tables"), ("S", "sequences"), ("f", "functions"), ("T", "types"), ("n", "schemas")];
                let kind = kinds.iter().find(|(letter, _)| *letter == kind).map_or("large objects", |(_, word)| *word);
                (
                    sql!("alter default privileges for role {}{schema} ", self.role(wanted, role), schema),
                    sql!("on {kind}", kind),
                )
            }
            ["column", column] => (Sql::new(), sql!("({}) on table {name}", quote(column), name)),
            ["type"] => (Sql::new(), sql!("on type {name}", name)),
            _ => {
                let schema = wanted.parent.filter(|schema| self.exists(*schema));
                let schema = schema.map_or("pg_catalog".into(), |schema| self.bare(schema));
                (Sql::new(), sql!("on {}", Sql::trusted(target).replace("@extschema@", schema)))
            }
        };
        let grant = |option: &'static str| {
            sql!("{prefix}grant {privilege} {what} to {grantee}{option}", prefix, privilege, what, grantee, option)
        };
        let revoke = sql!("{prefix}revoke {privilege} {what} from {grantee}", prefix, privilege, what, grantee);
        match (had, wanted.facet(facet)) {
            (_, Some("true")) => vec![grant(" with grant option")],
            (Some("true"), Some("false")) => vec![revoke, grant("")],
            (_, Some("false")) | (Some("revoked"), None) => vec![grant("")],
            _ => vec![revoke],
        }
    }
}
