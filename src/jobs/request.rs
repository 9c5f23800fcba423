//! What can be told of a plan's request without looking at the journal.

use std::time::Duration;

use serde_json::Value;

use super::documents::{PlanKind, PlanRequest};
use crate::error::{Code, Error, Result};
use crate::model::keywords::shell_word;
use crate::model::time;
use crate::repair::{OnConflict, Policy};
use crate::select::{Selection, Stop};

impl PlanRequest {
    pub fn lock_limit(&self) -> Result<Option<Duration>> {
        self.max_lock_time.as_deref().map(time::duration).transpose()
    }

    /// The `walback undo` that makes this request.
    pub fn command(&self) -> String {
        let fields = |request: &Self| match serde_json::to_value(request) {
            Ok(Value::Object(fields)) => fields,
            _ => Default::default(),
        };
        let mut flags = self.select.to_pairs();
        flags.extend(self.except.iter().map(|group| ("except".into(), group.to_group())));
        let usual = fields(&Self::default());
        for (name, value) in fields(&Self { select: Selection::default(), except: Vec::new(), ..self.clone() }) {
            let values = match value {
                _ if usual[&name] == value => Vec::new(),
                Value::Array(values) => values,
                value => vec![value],
            };
            flags.extend(values.iter().map(|own| (name.clone(), own.as_str().map_or(own.to_string(), str::to_owned))));
        }
        let is_switch = |name: &String| name == "include_unclear" || usual.get(name).is_some_and(Value::is_boolean);
        let flag = |(name, value): &(String, String)| match name.replace('_', "-") {
            flag if is_switch(name) => format!(" --{flag}"),
            flag if value.starts_with('-') => format!(" --{flag}={}", shell_word(value)),
            flag => format!(" --{flag} {}", shell_word(value)),
        };
        format!("walback undo{}", flags.iter().map(flag).collect::<String>())
    }

    /// Finds what is wrong without looking at the journal, and makes its times exact.
    pub fn validated(mut self) -> Result<Self> {
        let Self { kind, except, delta, target, start_at, stop_at, map, ddl, set_aside, .. } = self.clone();
        let keeps_later = OnConflict::All(Policy::KeepLater);
        let is_misplaced = kind == PlanKind::Redo && self.on_conflict != keeps_later;
        let on_conflict = if is_misplaced { OnConflict::default() } else { self.on_conflict.clone() };
        let shared = Self { kind, except, delta, on_conflict, no_dependents: self.no_dependents, ..Self::default() };
        let of_redo = Self { target, start_at, stop_at, map, ddl, set_aside, ..shared.clone() };
        let select = Selection { table: self.select.table.clone(), ..Selection::default() };
        let of_repair = Self { kind, select, target: self.target.clone(), map: self.map.clone(), ..Self::default() };
        let (fits, fields) = match kind {
            PlanKind::Undo => (of_redo == shared, "of the fields of a redo, an undo takes only except and delta"),
            PlanKind::Redo => (
                self == of_redo,
                "a redo takes target, except, start_at, stop_at, delta, map, ddl, set_aside, no_dependents and the on_conflict keep-later",
            ),
            PlanKind::Repair => (self == of_repair, "a repair takes target, map, and the table of select"),
        };
        if !fits {
            return Err(
                Error::usage(Code::UnknownField, "the request has a field of another kind of plan").hint(fields)
            );
        } else if kind != PlanKind::Undo && self.target.is_none() {
            return Err(
                Error::usage(Code::NoTarget, "this kind of plan needs a target").hint("name the copy with --target")
            );
        }
        self.stop_at = self.stop_at.map(|typed| Stop::parse(&typed, &time::past).map(Stop::exact)).transpose()?;
        if kind == PlanKind::Undo && self.select.is_empty() {
            return Err(Error::usage(Code::NoSelection, "an undo needs a selection")
                .hint("name the work with --xid, --since, --table or the like"));
        }
        if self.batch_rows == Some(0) || self.rows_per_second.is_some_and(|rate| rate == 0 || self.batch_rows.is_none())
        {
            return Err(Error::usage(Code::BadBatch, "the batch size or rate cannot be used")
                .hint("both must be at least 1, and a rate needs --batch-rows"));
        }
        self.lock_limit()?;
        std::iter::once(&mut self.select)
            .chain(&mut self.except)
            .try_for_each(|selection| selection.pin_times(&time::past))?;
        Ok(self)
    }
}
