//! The schema as it would be had the selected commands never run, and the statements that lead there.
//!
//! `lineages` says which objects are the same one, `merge` and `wanted` what each should be, and `script` how to get
//! there. Objects are never identified by name, except that one which takes a dropped one's name succeeds it.
//!
//! A redo uses the same statements: `redo::plan` sets a target's objects beside the source's, and says what one
//! command should make of them.

mod absence;
mod attaching;
mod columns;
mod create;
mod diff;
mod facets;
mod grants;
mod lineages;
mod merge;
mod names;
mod order;
mod probes;
mod proof;
mod remove;
mod rename;
mod replay;
mod rights;
mod script;
mod sequences;
mod tables;
mod wanted;

pub use diff::{Fills, ReplayContext, SchemaDiff};
pub use lineages::Lineages;
pub use lineages::title;
pub use merge::{Aspect, same_definition};
pub use proof::{Proof, Proved, steady_words};
pub use replay::also_search;
pub use script::{Online, Probe, Script, Server, Statement, Test};
pub use wanted::{LeftOutTables, SchemaConflict, WantedSchema};

#[cfg(test)]
mod tests;
