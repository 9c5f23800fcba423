//! What a trigger or a rule reads and writes, as far as the words of its code tell.
//!
//! The server records no dependencies of a function's body. A name that is put together at run time, and whatever a
//! function in C does beyond its arguments, stay unknown.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::tokenizer::{Token, Tokenizer};

use super::{Catalog, EventId, Object, ObjectId, ObjectKind, Oid, Op, SentRow, TableDef};

/// So many functions that a trigger's function calls are read too.
const CALLS: usize = 20;

/// Names as the server reads them, and signs. What stands in a string counts too, as that may be executed.
fn words(text: &str, found: &mut Vec<String>) {
    for token in Tokenizer::new(&PostgreSqlDialect {}, text).tokenize().unwrap_or_default() {
        match token {
            Token::Word(word) if word.quote_style.is_some() => found.push(word.value),
            Token::Word(word) => found.push(word.value.to_lowercase()),
            Token::DollarQuotedString(body) => words(&body.value, found),
            Token::SingleQuotedString(body) => words(&body, found),
            Token::Assignment => found.push("=".into()),
            Token::Whitespace(_) => {}
            other => found.push(other.to_string()),
        }
    }
}

/// The columns of a WHEN clause that asks only whether columns differ between OLD and NEW.
fn compared_with_old(definition: &[String]) -> Vec<String> {
    let clause = definition.iter().map(String::as_str).skip_while(|word| *word != "when").skip(1);
    let clause: Vec<&str> =
        clause.take_while(|word| *word != "execute").filter(|word| !["(", ")"].contains(word)).collect();
    let column = |test: &[&str]| match test {
        [one, ".", column, "<>", other, ".", same] | [one, ".", column, "is", "distinct", "from", other, ".", same] => {
            (one != other && column == same && *column != "*").then(|| (*column).to_owned())
        }
        _ => None,
    };
    clause.split(|word| ["and", "or"].contains(word)).map(column).collect::<Option<_>>().unwrap_or_default()
}

/// A table as the code names it.
#[derive(Clone, Debug, PartialEq)]
struct TableName {
    schema: Option<String>,
    name: String,
}

impl TableName {
    /// With the words that follow it.
    fn read<'a>(words: &'a [&'a str]) -> Option<(Self, &'a [&'a str])> {
        match words.strip_prefix(&["only"]).unwrap_or(words) {
            [schema, ".", name, rest @ ..] => {
                Some((Self { schema: Some((*schema).into()), name: (*name).into() }, rest))
            }
            [name, rest @ ..] => Some((Self { schema: None, name: (*name).into() }, rest)),
            [] => None,
        }
    }

    fn fits(&self, table: &TableDef) -> bool {
        self.name == table.name && self.schema.as_ref().is_none_or(|schema| *schema == table.schema)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TriggerCode {
    ops: Vec<Op>,
    pub is_for_each_row: bool,
    update_of: Vec<String>,
    /// Its WHEN clause holds only if one of these has changed. Empty if it is not of that kind.
    when_changed: Vec<String>,
    mentioned: BTreeSet<String>,
    writes: Vec<(Op, TableName)>,
    reads: Vec<TableName>,
    /// The columns of its own row that it sets, each with the words of that statement.
    pub assigns: Vec<(String, Vec<String>)>,
    /// For each `a = new.b`: the column of another table, and that of its own row.
    pub lookups: Vec<(String, String)>,
    /// The columns that it names after NEW or OLD.
    pub own_columns: BTreeSet<String>,
}

impl TriggerCode {
    /// `function` gives the definition of one that the trigger uses, and `called` of the functions and views with a name.
    /// `None` if it is disabled, or fires only for a replica.
    pub fn of(
        trigger: &Object,
        function: impl Fn(ObjectId) -> Option<String>,
        called: impl Fn(&str) -> Vec<String>,
    ) -> Option<Self> {
        let is_trigger = matches!(trigger.kind, ObjectKind::Trigger | ObjectKind::Rule);
        let fires = is_trigger && matches!(trigger.facet("firing"), None | Some("A"));
        fires.then(|| {
            Self::read(trigger.text("definition"), trigger.uses.iter().filter_map(|used| function(*used)), called)
        })
    }

    fn read(definition: &str, functions: impl Iterator<Item = String>, called: impl Fn(&str) -> Vec<String>) -> Self {
        let mut own = Vec::new();
        words(definition, &mut own);
        let is_rule = own.get(1).is_some_and(|word| word == "rule");
        let end = own.iter().position(|word| word == if is_rule { "to" } else { "on" }).unwrap_or_default();
        let (head, tail) = own.split_at(end);
        let head = &head[3.min(end)..];
        let ops =
            [Op::Insert, Op::Update, Op::Delete].into_iter().filter(|op| head.iter().any(|word| word == op.name()));
        let listed = head.iter().skip_while(|word| *word != "of").skip(1).take_while(|word| *word != "or");
        let mut code = Self { ops: ops.collect(), update_of: listed.cloned().collect(), ..Self::default() };

        code.when_changed = compared_with_old(tail);
        code.is_for_each_row = tail.windows(2).any(|pair| pair == ["each", "row"]);
        let mut body = Vec::new();
        functions.for_each(|function| words(&function, &mut body));
        let is_before = head.iter().any(|word| word == "before");
        let arguments = tail.rsplit(|word| word == "(").next().unwrap_or_default();
        // The functions in C that set a column, such as tsvector_update_trigger, take it as their first argument.
        if let ([column, sources @ .., _], true) = (arguments, body.is_empty() && is_before) {
            code.assigns.push((column.clone(), sources.to_vec()));
        }
        let mut seen = BTreeSet::new();
        let mut at = 0;
        while at + 1 < body.len() && seen.len() < CALLS {
            let follows =
                |signs: &[&str]| body[at.saturating_sub(3)..at].iter().any(|word| signs.contains(&word.as_str()));
            let is_call = if body[at + 1] == "(" { !follows(&["function"]) } else { follows(&["from", "join"]) };
            let definitions = if is_call && !seen.contains(&body[at]) { called(&body[at]) } else { Vec::new() };
            seen.extend((!definitions.is_empty()).then(|| body[at].clone()));
            definitions.iter().for_each(|definition| words(definition, &mut body));
            at += 1;
        }
        body.extend(if is_rule { tail } else { arguments }.iter().cloned());
        code.scan(&body.iter().map(String::as_str).collect::<Vec<_>>(), is_before);
        code.mentioned = body.into_iter().collect();
        code
    }

    fn scan(&mut self, body: &[&str], is_before: bool) {
        let is_row = |word: &str| word == "new" || word == "old";
        let statement =
            |rest: &[&str]| rest.iter().take_while(|word| **word != ";").map(|word| (*word).to_owned()).collect();
        for at in 1..body.len() {
            let table = |rest| TableName::read(rest).map(|(name, _)| name);
            if let [row, ".", column, ..] = &body[at - 1..]
                && is_row(row)
            {
                self.own_columns.insert((*column).into());
            }
            match &body[at - 1..] {
                [_, "insert", "into", rest @ ..] => {
                    let words: Vec<String> = statement(rest);
                    let is_upsert = words.windows(2).any(|pair| pair == ["do", "update"]);
                    self.writes.extend(table(rest).map(|name| (Op::Insert, name)));
                    self.writes.extend(table(rest).filter(|_| is_upsert).map(|name| (Op::Update, name)));
                }
                [_, "merge", "into", rest @ ..] => self
                    .writes
                    .extend([Op::Insert, Op::Update, Op::Delete].into_iter().filter_map(|op| Some((op, table(rest)?)))),
                ["delete", "from", rest @ ..] => self.writes.extend(table(rest).map(|name| (Op::Delete, name))),
                [before, "update", rest @ ..] if *before != "do" => {
                    let named =
                        TableName::read(rest).filter(|(_, rest)| rest.iter().take(3).any(|word| *word == "set"));
                    self.writes.extend(named.map(|(name, _)| (Op::Update, name)));
                }
                [before, "from" | "join", rest @ ..] if *before != "distinct" => {
                    let clause =
                        rest.iter().take_while(|word| ![";", "where", "select", "on", "group", "order"].contains(word));
                    let others = clause.zip(1..).filter(|(word, _)| [",", "("].contains(word)).map(|(_, next)| next);
                    self.reads.extend([0].into_iter().chain(others).filter_map(|next| table(&rest[next..])));
                }
                [";" | "begin" | "then" | "else" | "loop", "new", ".", column, "=", rest @ ..] if is_before => {
                    self.assigns.push(((*column).into(), statement(rest)))
                }
                ["into", "new", ".", column, ..] if is_before => {
                    let start = body[..at].iter().rposition(|word| *word == ";").map_or(0, |end| end + 1);
                    self.assigns.push(((*column).into(), statement(&body[start..])));
                }
                [before, other, "=", row, ".", own, ..] if is_row(row) && *before != "set" => {
                    self.lookups.push(((*other).into(), (*own).into()))
                }
                [_, row, ".", own, "=", rest @ ..] if is_row(row) => {
                    self.lookups.extend(table(rest).map(|other| (other.name, (*own).into())))
                }
                _ => {}
            }
        }
    }

    pub fn fires_on(&self, op: Op) -> bool {
        self.ops.contains(&op)
    }

    pub fn fires_for(&self, row: &SentRow) -> bool {
        // An update that changed nothing may have named any column.
        let is_listed = || {
            self.update_of.is_empty()
                || row.change.before == row.change.after
                || row.changed().any(|column| self.update_of.contains(&column.name))
        };
        let passes =
            || self.when_changed.is_empty() || row.changed().any(|column| self.when_changed.contains(&column.name));
        self.fires_on(row.op()) && (row.op() != Op::Update || is_listed() && passes())
    }

    pub fn mentions(&self, name: &str) -> bool {
        self.mentioned.contains(name)
    }

    pub fn reads(&self, table: &TableDef) -> bool {
        self.reads.iter().any(|name| name.fits(table))
    }

    /// What it does to a table.
    pub fn writes<'a>(&'a self, table: &'a TableDef) -> impl Iterator<Item = Op> + 'a {
        self.writes.iter().filter(|(_, name)| name.fits(table)).map(|(op, _)| *op)
    }

    pub fn writes_only(&self, table: &TableDef) -> bool {
        self.writes.iter().all(|(_, name)| name.fits(table))
    }

    /// Its code writes, changes, skips and rejects nothing.
    pub fn is_idle(&self) -> bool {
        let acts =
            ["raise", "assert", "perform", "execute", "call", "notify", "null"].iter().any(|word| self.mentions(word));
        self.mentions("return") && !acts && !self.writes_any() && self.assigns.is_empty()
    }

    /// It keeps a column such as `updated_at`, and does nothing else.
    pub fn only_stamps_time(&self) -> bool {
        // moddatetime, which is in C, has no words.
        let is_stamp = |(_, words): &(String, Vec<String>)| {
            words.is_empty() || words.iter().any(|word| super::time::CLOCK_FUNCTIONS.contains(&word.as_str()))
        };
        !self.writes_any() && !self.assigns.is_empty() && self.assigns.iter().all(is_stamp)
    }

    pub fn writes_any(&self) -> bool {
        !self.writes.is_empty()
    }
}

/// One with its name.
pub type Named = Rc<(String, TriggerCode)>;

/// Reads the triggers and rules of each table once for each state of the schema.
#[derive(Default)]
pub struct Triggers {
    functions: OnceCell<FxHashMap<String, Vec<Arc<Object>>>>,
    known: RefCell<FxHashMap<(Oid, EventId), Vec<Named>>>,
    /// Those that can fire without a journaled row change, in the state of the schema that was last asked about.
    unseen: RefCell<Option<(EventId, Vec<Named>)>>,
}

impl Triggers {
    /// The present definitions of the functions and views with a name.
    fn functions_named(&self, catalog: &Catalog, name: &str) -> Vec<String> {
        let functions = self.functions.get_or_init(|| {
            let mut by_name: FxHashMap<String, Vec<_>> = FxHashMap::default();
            for function in catalog
                .objects
                .current()
                .filter(|object| [ObjectKind::Function, ObjectKind::View].contains(&object.kind))
            {
                by_name.entry(function.name.clone()).or_default().push(function.clone());
            }
            by_name
        });
        functions
            .get(name)
            .into_iter()
            .flatten()
            .take(CALLS)
            .map(|own| format!("; {} {} ;", own.text("definition"), own.text("query")))
            .collect()
    }

    /// What a function does by itself.
    pub fn of_function(&self, catalog: &Catalog, function: &Object) -> TriggerCode {
        TriggerCode::read("", [function.text("definition").to_owned()].into_iter(), |name| {
            self.functions_named(catalog, name)
        })
    }

    /// With its function as that was at an event.
    pub fn code(&self, catalog: &Catalog, trigger: &Object, id: EventId) -> Option<TriggerCode> {
        let function = |used| catalog.objects.near(used, id).filter(|own| own.kind == ObjectKind::Function);
        let definition = |used| function(used).map(|own| own.text("definition").to_owned());
        TriggerCode::of(trigger, definition, |name| self.functions_named(catalog, name))
    }

    /// Whether it is on a view or an unprotected table, or may take the place of its row's write.
    fn may_fire_unseen(catalog: &Catalog, trigger: &Object, id: EventId) -> bool {
        let skips_row = |used: &ObjectId| {
            let function = catalog.objects.near(*used, id).filter(|own| own.kind == ObjectKind::Function);
            let text = function.map(|own| own.text("definition").to_lowercase()).unwrap_or_default();
            text.split("return").skip(1).any(|rest| rest.trim_start().starts_with("null"))
        };
        let definition = trigger.text("definition");
        catalog.def_at(trigger.unit.1, id).is_none_or(|def| def.membership.is_none() && !def.partitioned)
            || definition.contains(" INSTEAD ")
            || definition.contains(" BEFORE ") && trigger.uses.iter().any(skips_row)
    }

    /// Those of other relations that write a table and may leave no other trace, each as if it fired for those writes.
    pub fn unseen_writers(&self, catalog: &Catalog, table: Oid, id: EventId) -> Vec<Named> {
        let (state, mut unseen) = (catalog.objects.last_change(id), self.unseen.borrow_mut());
        unseen.take_if(|(known, _)| *known != state);
        let (_, all) = unseen.get_or_insert_with(|| {
            let triggers =
                catalog.objects.all_at(id).filter(|own| matches!(own.kind, ObjectKind::Trigger | ObjectKind::Rule));
            let named = |own: &Arc<Object>| {
                Some(Rc::new((format!("{} {}", own.noun(), own.name), self.code(catalog, own, id)?)))
            };
            (state, triggers.filter(|own| Self::may_fire_unseen(catalog, own, id)).filter_map(named).collect())
        });
        let defs = [table, catalog.root_at(table, id)].map(|own| catalog.def_at(own, id));
        let as_own = |(name, code): &(String, TriggerCode)| {
            let ops: Vec<Op> = defs.iter().flatten().flat_map(|def| code.writes(def)).collect();
            let TriggerCode { mentioned, writes, reads, .. } = (!ops.is_empty()).then(|| code.clone())?;
            Some(Rc::new((name.clone(), TriggerCode { ops, mentioned, writes, reads, ..TriggerCode::default() })))
        };
        all.iter().filter_map(|own| as_own(own)).collect()
    }

    /// Those that fire for a table's rows at an event, its top table's included.
    pub fn of(&self, catalog: &Catalog, table: Oid, id: EventId) -> Vec<Named> {
        let objects = &catalog.objects;
        let read = || {
            let code = |trigger: &Arc<Object>| {
                let code = self.code(catalog, trigger, id).filter(|_| trigger.facet("inherited").is_none())?;
                Some(Rc::new((format!("{} {}", trigger.noun(), trigger.name), code)))
            };
            let units = BTreeSet::from([table, catalog.root_at(table, id)]).into_iter().map(ObjectId::relation);
            units.flat_map(|unit| objects.ever_within(unit)).filter_map(|part| code(objects.at(part, id)?)).collect()
        };
        self.known.borrow_mut().entry((table, objects.last_change(id))).or_insert_with(read).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code(trigger: &str, body: &str) -> TriggerCode {
        let function = (!body.is_empty()).then(|| format!("CREATE FUNCTION public.f() AS $x$ begin {body} end $x$"));
        let called = |name: &str| Vec::from_iter((name == "bill").then(|| "$$ delete from credit $$".to_owned()));
        TriggerCode::read(trigger, function.into_iter(), called)
    }

    #[test]
    fn finds_the_tables_that_it_writes_and_reads() {
        let trigger = "CREATE TRIGGER t AFTER INSERT ON public.line FOR EACH ROW EXECUTE FUNCTION public.f()";
        for (body, writes, reads) in [
            ("update shop.invoice i set total = (select sum(n) from line);", "update invoice", "line"),
            ("insert into \"Sum\" values (1) on conflict (id) do update set n = 2;", "insert Sum,update Sum", ""),
            ("execute 'insert into audit select 1'; perform bill(new.id);", "insert audit,delete credit", ""),
            ("if new.a is distinct from old.a then raise 'cannot update invoice'; end if;", "", ""),
        ] {
            let code = code(trigger, body);
            let written: Vec<_> =
                code.writes.iter().map(|(op, table)| format!("{} {}", op.name(), table.name)).collect();
            let read: Vec<_> = code.reads.iter().map(|table| table.name.as_str()).collect();
            assert_eq!((written.join(",").as_str(), read.join(",").as_str()), (writes, reads), "{body}");
            assert_eq!(code.ops, [Op::Insert]);
        }
    }

    #[test]
    fn knows_a_when_clause_that_only_compares_old_and_new() {
        for (when, columns) in [
            ("((old.a IS DISTINCT FROM new.a) OR (new.b <> old.b))", "a,b"),
            ("((old.a <> new.a) OR (new.b = 1))", ""),
            ("(old.* IS DISTINCT FROM new.*)", ""),
        ] {
            let trigger =
                format!("CREATE TRIGGER t AFTER UPDATE ON public.doc FOR EACH ROW WHEN {when} EXECUTE FUNCTION f()");
            assert_eq!(code(&trigger, "").when_changed.join(","), columns, "{when}");
        }
    }

    #[test]
    fn finds_the_columns_that_it_sets() {
        let trigger = "CREATE TRIGGER t BEFORE UPDATE OF a OR INSERT ON public.doc FOR EACH ROW EXECUTE FUNCTION";
        for (function, body, column, source) in [
            ("public.f()", "if new.a = 1 then new.login := lower(new.email); end if;", "login", "email"),
            ("public.f()", "select price into new.cost from product where id = new.product;", "cost", "price"),
            ("tsvector_update_trigger('words', 'pg_catalog.simple', 'title')", "", "words", "title"),
        ] {
            let code = code(&format!("{trigger} {function}"), body);
            let [(assigned, words)] = &code.assigns[..] else { panic!("{code:?}") };
            assert!(assigned == column && words.iter().any(|word| word == source), "{code:?}");
            assert_eq!(code.update_of, ["a"]);
        }
    }
}
