//! The statements for what is set apart from a definition: owners, privileges, comments and options.

use std::collections::{BTreeMap, BTreeSet};

use super::script::{Builder, Lock};
use super::sequences;
use crate::model::run_as::with_pinned_path;
use crate::model::sql::{Joined, Sql, literal, quote, sql};
use crate::model::{Object, ObjectKind as Kind};

pub type Facets = BTreeMap<String, String>;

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

impl Builder<'_> {
    /// Gives an object the facets that it should have.
    pub fn adjust(&mut self, wanted: &Object) {
        let is_new = self.made.contains_key(&wanted.id);
        let Some(mut had) =
            self.made.get(&wanted.id).or(self.wanted_schema.live(wanted.id).map(|live| &*live.facets)).cloned()
        else {
            return;
        };
        if !self.exists(wanted.id) {
            return;
        }
        if self.diff.retype.contains_key(&wanted.id) {
            // A change of type resets these.
            had.retain(|name, _| name != "storage" && name != "compression");
        }
        had.retain(|name, _| {
            name.strip_prefix("trigger ").is_none_or(|trigger| !self.diff.rebuilt_triggers.contains(trigger))
        });
        if wanted.kind == Kind::Other && !wanted.text("arguments").is_empty() {
            self.wording(wanted);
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
        // Default privileges must not reach what the script itself makes.
        let is_due = |name: &&&String| self.rows_written || !name.starts_with("right ");
        let names: Vec<&String> = names.iter().filter(is_due).copied().collect();
        let mut statements: Vec<Sql> =
            names.iter().flat_map(|name| self.facet(wanted, name, had.get(*name).map(String::as_str))).collect();
        statements.dedup();
        let identity = self.object(wanted.unit).keyword("replica_identity");
        if is_new
            && wanted.unit != wanted.id
            && !self.made.contains_key(&wanted.unit)
            && let Some(identity) =
                identity.filter(|identity| identity.replace("\"", "") == *format!("using index {}", wanted.name))
        {
            statements.push(sql!("alter table only {} replica identity {identity}", self.holder(wanted.id), identity));
        }
        let is_unreported = wanted.kind == Kind::Database || wanted.text("noun") == "event trigger";
        self.script.is_partly_unreported |= is_unreported && !names.is_empty();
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

    fn has_trigger_above(&self, table: &Object, name: &str) -> bool {
        table.link("parents").iter().any(|parent| {
            self.parts(self.object(*parent), Kind::Trigger).iter().any(|trigger| trigger.name == name)
                || self.has_trigger_above(self.object(*parent), name)
        })
    }

    /// For the facet `setting ROLE NAME`, whose value is a list.
    fn setting(&mut self, database: &Object, facet: &str) -> Sql {
        let [_, role, name] = facet.splitn(3, ' ').collect::<Vec<_>>()[..] else { return Sql::new() };
        let holder = match role {
            "0" => self.reference(database.id),
            role => sql!("role {} in {}", self.role(database, role), self.reference(database.id)),
        };
        match database.facet(facet).and_then(|values| serde_json::from_str::<Vec<String>>(values).ok()) {
            Some(values) => sql!(
                "alter {holder} set {} to {}",
                quote(name),
                values.iter().map(|value| literal(value)).joined(", "),
                holder
            ),
            None => sql!("alter {holder} reset {}", quote(name), holder),
        }
    }

    pub fn role(&mut self, object: &Object, oid: &str) -> Sql {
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
            ("index_comment", _) => {
                sql!("comment on index {} is {}", self.name(lineage), value.map_or("null".into(), literal))
            }
            ("not_null_comment", _) => {
                let Some(constraint) = wanted.facet("not_null") else { return Vec::new() };
                sql!(
                    "comment on constraint {} on {holder} is {}",
                    quote(constraint),
                    value.map_or("null".into(), literal),
                    holder
                )
            }
            _ if name.starts_with("right ") => return self.extra_right(wanted, name, had),
            _ if name.starts_with("setting ") => self.setting(wanted, name),
            _ if name.starts_with("option ") => {
                let verb = if had.is_some() { either("set", "drop") } else { "add" };
                let value = value.map(literal).unwrap_or_default();
                sql!("{alter} options ({verb} {} {value})", quote(&name["option ".len()..]), alter, verb, value)
            }
            (_, Kind::Index | Kind::Constraint) if name.starts_with("statistics ") => {
                let column = name["statistics ".len()..].parse::<i16>().unwrap_or_default();
                sql!(
                    "{alter} alter column {column} set statistics {}",
                    wanted.keyword(name).unwrap_or("-1".into()),
                    alter,
                    column
                )
            }
            ("connection_limit", _) => {
                sql!("{alter} connection limit {}", wanted.keyword(name).unwrap_or("-1".into()), alter)
            }
            ("publishing", _) => sql!("{alter} set ({})", wanted.keyword(name).unwrap_or_default(), alter),
            ("replica_identity", _) => sql!(
                "alter table only {} replica identity {}",
                self.name(lineage),
                wanted.keyword(name).unwrap_or("default".into())
            ),
            ("access_method", _) if value.is_none() && self.is_partitioned(lineage) => {
                sql!("{alter} set access method default", alter)
            }
            ("access_method", _) => sql!("{alter} set access method {}", quote(value.unwrap_or("heap")), alter),
            ("unpopulated", _) if !self.made.contains_key(&lineage) => {
                sql!("refresh {}{}", self.reference(lineage), either(" with no data", ""))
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
            ("not_null", Kind::Domain) => match (had, value) {
                (_, None) => return Vec::new(),
                (Some(old), Some(new)) if !old.is_empty() && !new.is_empty() => {
                    sql!("{alter} rename constraint {} to {}", quote(old), quote(new), alter)
                }
                (None, Some(name)) if !name.is_empty() => {
                    sql!("{alter} add constraint {} not null", quote(name), alter)
                }
                _ => sql!("{alter} set not null", alter),
            },
            ("not_null", Kind::Column) if self.server.version >= 180_000 => {
                // A parent's statement renames what it has handed down.
                let is_own = wanted.facet("not_null_inherited").is_none() && !self.loosened.contains(&lineage);
                let (Some(old), Some(new), true) = (had, value, is_own && value != Some("")) else { return Vec::new() };
                sql!("alter table {holder} rename constraint {} to {}", quote(old), quote(new), holder)
            }
            ("unvalidated", _) if value.is_none() => {
                let whole = self.object(wanted.unit).kind.noun();
                self.validating(wanted, sql!("alter {whole} {holder} validate constraint {bare}", whole, holder, bare))
            }
            ("firing", Kind::Other) => sql!("{alter} {}", firing(value), alter),
            ("firing", kind) => {
                sql!("alter table only {holder} {} {} {bare}", firing(value), kind.noun(), holder, bare)
            }
            // The trigger has gone with its parent's.
            (_, Kind::Table)
                if name
                    .strip_prefix("trigger ")
                    .is_some_and(|own| value.is_none() && !self.has_trigger_above(wanted, own)) =>
            {
                return Vec::new();
            }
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
                let kind = wanted.keyword("as").unwrap_or("bigint".into());
                sql!("{alter} as {kind} {}{}", sequences::options(wanted), self.restart_clause(wanted), alter, kind)
            }
            _ => return Vec::new(),
        };
        vec![one]
    }
}
