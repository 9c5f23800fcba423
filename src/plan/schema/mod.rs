//! The schema as it would be had the selected commands never run, and the statements that lead there.
//!
//! `lines` says which objects are the same one, `merge` and `target` what each should be, and `script` how to get
//! there. Objects are never identified by name, except that one which takes a dropped one's name succeeds it.
//!
//! A redo uses the same statements: `survey` sets a target's objects beside the source's, and `forward` says what one
//! command should make of them.

mod create;
mod facets;
mod forward;
mod lines;
mod merge;
mod names;
mod onward;
mod probes;
mod remove;
mod rights;
mod script;
mod sequences;
mod survey;
mod target;
mod work;

pub use forward::Command;
pub use lines::title;
pub use onward::also_search;
pub use probes::{Probe, Test};
pub use script::{Online, Script, Server, Statement};
pub use survey::{Found, Search};
pub use target::{Objection, Spared, Target};
pub use work::{Fills, Work};
