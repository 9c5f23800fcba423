//! The statements for what is set apart from a definition: owners, privileges, comments and options.

use std::collections::{BTreeMap, BTreeSet};

use super::script::{Builder, Lock};
use super::sequences;
use crate::model::run_as::with_pinned_path;
use crate::model::sql::{Joined, Sql, literal, quote, sql};
use crate::model::{Object, ObjectKind as Kind};

type Facets = BTreeMap<String, String>;

/// `name=value` entries as they follow SET, and the names alone for RESET.
pub fn storage_options(json: Option<&str>) -> (Vec<Sql>, Vec<Sql>) {
    let entries: Vec<String> = json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
    let dotted = |name: &str| name.split('.').map(quote).joined(".");
    let pairs = entries.iter().filter_map(|entry| entry.split_once('='));
    pairs.map(|(name, value)| (sql!("{} = {}", dotted(name), literal(value)), dotted(name))).unzip()
}

fn firing(facet: Option<&str>) -> &'static str {
    match facet {
        Some("D") => "disable",
        Some("A") => "enable always",
        Some("R") => "enable replica",
        _ => "enable",
    }
}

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
    /// Gives an object the facets that it should have.
    pub fn adjust(&mut self, wanted: &Object) {
        let is_new = self.made.contains_key(&wanted.id);
        let Some(had) =
            self.made.get(&wanted.id).or(self.wanted_schema.live(wanted.id).map(|live| &live.facets)).cloned()
        else {
            return;
        };
        if !self.exists(wanted.id) {
            return;
        }
        let names: BTreeSet<&String> =
            had.keys().chain(wanted.facets.keys()).filter(|name| had.get(*name) != wanted.facets.get(*name)).collect();
        if let Some(owner) = wanted.facet("owner")
            && names.contains(&"owner".to_owned())
            && wanted.kind != Kind::Identity
            && !self.names.owners.contains_key(&wanted.id)
        {
            let owner = self.role(wanted, owner);
            self.push(sql!("alter {} owner to {owner}", self.reference(wanted.id), owner));
            self.lock(wanted.id, Lock::Everything);
        }
        let mut statements: Vec<Sql> =
            names.iter().flat_map(|name| self.facet(wanted, name, had.get(*name).map(String::as_str))).collect();
        statements.dedup();
        for sql in statements {
            if !sql.starts_with("comment") {
                self.lock(wanted.id, Lock::Everything);
            }
            self.push(sql);
        }
        if let Some(column) = wanted.link("owned_by").first()
            && !self.names.owners.contains_key(&wanted.id)
        {
            self.push(sql!(
                "alter sequence {} owned by {}.{}",
                self.name(wanted.id),
                self.holder(*column),
                self.bare(*column)
            ));
        }
        self.privileges(wanted, had, is_new);
    }

    fn role(&mut self, object: &Object, oid: &str) -> Sql {
        let oid = if oid == "o" {
            object.facet("owner").or(self.object(object.unit).facet("owner")).unwrap_or(oid)
        } else {
            oid
        };
        match self.server.roles.get(oid) {
            _ if oid == "0" => "public".into(),
            Some(name) => quote(name),
            None => {
                self.refuse(object.id, &format!("needs the role with OID {oid}, which has been dropped"));
                Sql::new()
            }
        }
    }

    fn facet(&mut self, wanted: &Object, name: &str, had: Option<&str>) -> Vec<Sql> {
        let lineage = wanted.id;
        let value = wanted.facet(name);
        let holder = self.holder(lineage);
        let bare = self.bare(lineage);
        let alter = match wanted.kind {
            Kind::Column | Kind::ViewColumn => sql!("alter table only {holder} alter column {bare}", holder, bare),
            Kind::Constraint => sql!("alter index {}", self.name(lineage)),
            _ => sql!("alter {}", self.reference(lineage)),
        };
        let either = |set: &'static str, unset: &'static str| if value.is_some() { set } else { unset };
        let one = match (name, wanted.kind) {
            ("comment", _) => {
                sql!("comment on {} is {}", self.reference(lineage), value.map_or("null".into(), literal))
            }
            ("options", _) => {
                let (set, _) = storage_options(value);
                let (_, reset) = storage_options(had);
                let clauses = [("reset", reset), ("set", set)].into_iter().filter(|(_, list)| !list.is_empty());
                return clauses
                    .map(|(verb, list)| sql!("{alter} {verb} ({})", list.joined(", "), alter, verb))
                    .collect();
            }
            ("tablespace", _) => sql!("{alter} set tablespace {}", quote(value.unwrap_or("pg_default")), alter),
            ("unlogged", kind) if kind != Kind::Table || self.diff.replay_context.is_some() => {
                sql!("{alter} set {}", either("unlogged", "logged"), alter)
            }
            ("unlogged", _) => {
                self.refuse(lineage, "is or was unlogged, so the journal lacks its rows");
                return Vec::new();
            }
            ("row_security", _) => sql!("{alter} {} row level security", either("enable", "disable"), alter),
            ("forced_row_security", _) => sql!("{alter} {} row level security", either("force", "no force"), alter),
            ("clustered", _) if value.is_some() => sql!("alter table {holder} cluster on {bare}", holder, bare),
            ("clustered", _)
                if self.wanted_schema.within(wanted.unit).iter().any(|other| other.facet(name).is_some()) =>
            {
                return Vec::new();
            }
            ("clustered", _) => sql!("alter table {holder} set without cluster", holder),
            ("statistics", _) => sql!("{alter} set statistics {}", wanted.keyword(name).unwrap_or("-1".into()), alter),
            ("compression", _) => sql!(
                "{alter} set compression {}",
                value.map_or("default", |method| if method == "l" { "lz4" } else { "pglz" }),
                alter
            ),
            ("storage", _) => {
                let kinds = [("p", "plain"), ("e", "external"), ("m", "main"), ("x", "extended")];
                let code = value.unwrap_or(wanted.text("storage"));
                sql!(
                    "{alter} set storage {}",
                    kinds.iter().find(|(letter, _)| *letter == code).map_or("extended", |(_, word)| *word),
                    alter
                )
            }
            ("not_null", Kind::Domain) if value.is_some() => sql!("{alter} set not null", alter),
            ("not_null", Kind::Column) if self.server.version >= 180_000 => {
                let (Some(old), Some(new)) = (had, value) else { return Vec::new() };
                sql!("alter table {holder} rename constraint {} to {}", quote(old), quote(new), holder)
            }
            ("unvalidated", _) if value.is_none() => {
                let whole = self.object(wanted.unit).kind.noun();
                self.validating(wanted, sql!("alter {whole} {holder} validate constraint {bare}", whole, holder, bare))
            }
            ("firing", kind) => sql!("alter table {holder} {} {} {bare}", firing(value), kind.noun(), holder, bare),
            (_, Kind::Table) if name.starts_with("trigger ") => {
                sql!(
                    "alter table only {} {} trigger {}",
                    self.name(lineage),
                    firing(value),
                    quote(&name["trigger ".len()..])
                )
            }
            ("key_triggers", _) => {
                let table = literal(&self.name(lineage));
                let verb = firing(value);
                let body = sql!(
                    "declare own name; begin for own in select tgname from pg_catalog.pg_trigger where tgrelid = {table}::regclass
           and tgisinternal and (tgparentid = 0 or tgname ~ '^RI_ConstraintTrigger')
         loop execute format('alter table only %s {verb} trigger %I', {table}, own); end loop; end",
                    table,
                    verb
                );
                with_pinned_path(&sql!("do {}", literal(&body)))
            }
            ("roles", _) if had.is_none() && value == Some("0") => return Vec::new(),
            ("roles", _) => {
                let roles: Vec<_> = value.unwrap_or("0").split(' ').map(|oid| self.role(wanted, oid)).collect();
                sql!("{alter} to {}", roles.joined(", "), alter)
            }
            ("generated", _) => {
                let column = self.bare(wanted.parent.expect("an identity has a column"));
                sql!(
                    "alter table {holder} alter column {column} set generated {}",
                    wanted.keyword(name).unwrap_or_default(),
                    holder,
                    column
                )
            }
            ("as" | "increment by" | "minvalue" | "maxvalue" | "start with" | "cache" | "cycle", _) => {
                sql!(
                    "{alter} as {} {}",
                    wanted.keyword("as").unwrap_or("bigint".into()),
                    sequences::options(wanted),
                    alter
                )
            }
            _ => return Vec::new(),
        };
        vec![one]
    }

    /// What a new object of this kind lets its owner and everyone do.
    fn usual_grants(&self, kind: Kind) -> Facets {
        let table = "SELECT INSERT UPDATE DELETE TRUNCATE REFERENCES TRIGGER MAINTAIN";
        let (own, public) = match kind {
            Kind::Table | Kind::View | Kind::MaterializedView => (table, ""),
            Kind::Sequence | Kind::Identity => ("SELECT UPDATE USAGE", ""),
            Kind::Schema => ("USAGE CREATE", ""),
            Kind::Function => ("EXECUTE", "EXECUTE"),
            Kind::Enum | Kind::Domain | Kind::Type => ("USAGE", "USAGE"),
            _ => ("", ""),
        };
        let known = |privilege: &&str| *privilege != "MAINTAIN" || self.server.version >= 170_000;
        let listed = [("o", own), ("0", public)].into_iter().flat_map(|(grantee, list)| {
            list.split_whitespace().filter(known).map(move |privilege| (grantee, privilege))
        });
        listed.map(|(grantee, privilege)| (format!("grant {grantee} o {privilege}"), "false".into())).collect()
    }

    fn privileges(&mut self, wanted: &Object, mut had: Facets, is_new: bool) {
        let lineage = wanted.id;
        let (columns, on) = match wanted.kind {
            Kind::Column | Kind::ViewColumn => {
                (sql!(" ({})", self.bare(lineage)), sql!("table {}", self.holder(lineage)))
            }
            Kind::View | Kind::MaterializedView => (Sql::new(), sql!("table {}", self.name(lineage))),
            _ => (Sql::new(), self.reference(lineage)),
        };
        if is_new {
            had = self.usual_grants(wanted.kind);
        }
        if is_new && !had.is_empty() && !self.server.default_grantees.is_empty() {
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
}
