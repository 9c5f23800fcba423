//! The undo speaks of its journal, and of commands and policies that a rescue does not have.

use crate::error::{Code, Error};
use crate::jobs::{Evaluation, PlanRequest};
use crate::select::Selection;

const REPLACEMENTS: [(&str, &str); 12] = [
    (", overwrite or cascade", " or overwrite"),
    (", or undo the later work too with --on-conflict cascade", ""),
    (", or undo it too with --on-conflict cascade", ""),
    (", or undo them too with --on-conflict cascade", ""),
    (", or undo its transactions too with --on-schema-conflict cascade", ""),
    ("the same `walback undo` again does only the rest", "run it again with --on-conflict keep-later for the rest"),
    ("walback undo", "walback rescue"),
    ("`walback log` shows the tables that changed", "check its spelling"),
    ("`walback log`", "--list"),
    ("no change in the journal matches it", "nothing that differs matches it"),
    ("as the journal has it", "as it was last read"),
    ("select the DROP too, or ", ""),
];

fn reword(text: &mut String) {
    for (from, to) in REPLACEMENTS {
        *text = text.replace(from, to);
    }
    // The positions in a rescue's journal are not the server's.
    while let Some(at) = text.find(" at LSN 0/") {
        let digits = text[at + 10..].chars().take_while(char::is_ascii_hexdigit).count();
        text.replace_range(at..at + 10 + digits, "");
    }
}

/// `typed` is the request as the operator gave it.
pub fn in_own_terms(evaluation: &mut Evaluation, typed: &PlanRequest) {
    if let Some(remedy) = &mut evaluation.remedy {
        let added = remedy.except.iter().filter(|group| !typed.except.contains(group));
        remedy.except = typed.except.iter().chain(added).cloned().collect();
        let Selection { table, column, op, r#where, .. } = remedy.select.clone();
        remedy.select = Selection { table, column, op, r#where, ..typed.select.clone() };
    }
    evaluation.schema.conflicts.iter_mut().for_each(|conflict| reword(&mut conflict.hint));
    let Some(problem) = &mut evaluation.error else { return };
    problem.command = evaluation.remedy.as_ref().map(|remedy| remedy.command());
    if problem.is(Code::NothingSelected) {
        problem.title = "the evidence shows no such change".into();
        problem.hint = "widen the selection; with a backup, --list shows what the WAL has".into();
    } else if problem.is(Code::Interrupted) && problem.hint.contains("walback plan") {
        problem.hint = "run it again".into();
    }
    [&mut problem.detail, &mut problem.hint].into_iter().for_each(reword);
}

pub fn error(mut error: Error) -> Error {
    reword(&mut error.problem.hint);
    error
}
