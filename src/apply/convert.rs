//! Repeats a later change of type on an old value, on a connection of its own.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tokio_postgres::Statement;
use tokio_util::sync::CancellationToken;

use super::metadata::printed;
use crate::error::{Kind, Result};
use crate::model::run_as::RunAs;
use crate::model::sql::{Sql, literal, quote, sql};
use crate::model::{Encoding, Retyping, Value};
use crate::postgres::{Session, Settings};
use crate::repair::unknown::{answered, exact};
use crate::rows::{Conversion, Converter};

/// So many answers are remembered at a time.
const REMEMBERED: usize = 50_000;

type Question = (Rc<Conversion>, Value);

pub struct Conversions {
    settings: Settings,
    encoding: Encoding,
    cancel: CancellationToken,
    session: OnceCell<Session>,
    /// `None` for one that cannot be repeated.
    prepared: RefCell<FxHashMap<Rc<Conversion>, Option<Statement>>>,
    answers: RefCell<FxHashMap<Question, Option<Value>>>,
}

/// What the server rejects is an answer; losing it is not.
fn unless_rejected<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind == Kind::Failed && error.sqlstate.is_some() => Ok(None),
        result => result.map(Some),
    }
}

impl Conversions {
    pub fn new(settings: &Settings, encoding: Encoding, cancel: &CancellationToken) -> Self {
        let (session, prepared, answers) = Default::default();
        Self { settings: settings.clone(), encoding, cancel: cancel.clone(), session, prepared, answers }
    }

    fn session(&self) -> Result<&Session> {
        if self.session.get().is_none() {
            let session = Session::connect(&self.settings)?.cancelled_by(&self.cancel);
            session.run("set client_min_messages = error")?;
            _ = self.session.set(session);
        }
        Ok(self.session.get().expect("just set"))
    }

    /// A target may lack the source's role. The database's owner then stands in for it.
    fn run_as(&self, owner: Option<&String>) -> Result<RunAs> {
        let named = owner.map_or("null".into(), |name| literal(&quote(name)));
        let role = sql!(
            "select coalesce(to_regrole({named})::oid, datdba) from pg_database where datname = current_database()",
            named
        );
        let session = self.session()?;
        let pinned = "set search_path = pg_catalog, pg_temp";
        session.run(pinned)?;
        let run_as = RunAs::known_role(session, &role)?;
        run_as.prepare(session)?;
        // For good, since each value is converted in a transaction of its own.
        session.run(crate::model::run_as::users_path_for_good()).map(|()| run_as)
    }

    fn prepare(&self, conversion: &Conversion, number: usize) -> Result<Statement> {
        let run_as = self.run_as(conversion.owner.as_ref())?;
        let session = self.session()?;
        let Conversion { from, to, settings, .. } = conversion;
        session.run(sql!("select {}", settings.path_call(false)))?;
        let column = quote(&conversion.column);
        let expression = match &conversion.how {
            Retyping::Using(expression) => {
                let expression = Sql::trusted(expression);
                // The server takes only an immutable expression of this one column for a generated one.
                let test = sql!("pg_temp.walback_test_{number}", number);
                session.run(sql!("create temp table {test} ({column} {from})", test, column, from))?;
                run_as.hand_over(session, &test)?;
                let add = sql!(
                    "alter table {test} add walback_new {to} generated always as ({expression}\n) stored",
                    test,
                    to,
                    expression
                );
                session.execute(run_as.statement(&add), &[])?;
                session.run(sql!("drop table {test}", test))?;
                expression
            }
            Retyping::Cast => sql!("{column}::{to}", column, to),
            _ => column.clone(),
        };
        let block = sql!(
            "declare walback_new {to}; begin select ({expression}\n) into walback_new from (select $1 as {column}) s; return walback_new; end",
            to,
            expression,
            column
        );
        let function = sql!("pg_temp.walback_convert_{number}", number);
        let body = settings.function_body(&block);
        session
            .execute(sql!("create function {function}({from}) returns {to} {body}", function, from, to, body), &[])?;
        session.run(sql!("grant execute on function {function} to public", function))?;
        let sql = sql!(
            "select ({})[1] from (select {function}($1::text::{from}) offset 0) f(v)",
            printed(["v".into()]),
            function,
            from
        );
        session.prepare(run_as.query(&sql, &["text"], 1))
    }
}

impl Converter for Conversions {
    fn convert(&self, conversion: &Rc<Conversion>, value: &Value) -> Result<Option<Value>> {
        let question = (conversion.clone(), value.as_deref().map(crate::model::Text::copied));
        if let Some(answer) = self.answers.borrow().get(&question) {
            return Ok(answer.clone());
        }
        let mut prepared = self.prepared.borrow_mut();
        if !prepared.contains_key(conversion) {
            let statement = unless_rejected(self.prepare(conversion, prepared.len()))?;
            prepared.insert(conversion.clone(), statement);
        }
        let Some(statement) = &prepared[conversion] else { return Ok(None) };
        let answer =
            unless_rejected(self.session()?.prepared::<Option<String>>(statement, &[&exact(value, self.encoding)?]))?
                .and_then(|text| answered(text, self.encoding).ok());
        let mut answers = self.answers.borrow_mut();
        if answers.len() >= REMEMBERED {
            answers.clear();
        }
        if value.as_ref().is_none_or(|text| text.len() < 256) {
            answers.insert(question, answer.clone());
        }
        Ok(answer)
    }

    fn evaluate(&self, expression: &Sql, type_name: &Sql, owner: Option<String>) -> Result<Option<Value>> {
        let sql = sql!(
            "select ({})[1] from (select ({expression})::{type_name}) e(v)",
            printed(["v".into()]),
            expression,
            type_name
        );
        let sql = self.run_as(owner.as_ref())?.query(&sql, &["text"], 0);
        Ok(unless_rejected(self.session()?.value::<Option<String>>(&sql, &[]))?
            .and_then(|text| answered(text, self.encoding).ok()))
    }
}
