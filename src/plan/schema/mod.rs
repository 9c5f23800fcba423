//! The schema as it would be had the selected commands never run, and the statements that lead there.
//!
//! `lines` says which objects are the same one, `merge` and `target` what each should be, and `script` how to get
//! there. Objects are never identified by name, except that one which takes a dropped one's name succeeds it.

mod create;
mod facets;
mod lines;
mod merge;
mod names;
mod probes;
mod remove;
mod script;
mod sequences;
mod target;
mod work;

pub use probes::{Probe, Test};
pub use script::{Online, Script, Server, Statement};
pub use target::{Objection, Spared, Target};
pub use work::{Fills, Work};
