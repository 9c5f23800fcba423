//! From a selection to one net repair for each row, with its conflicts.
//!
//! Nothing here talks to a server. What only a server can answer is asked through [`Predicates`] and [`Copies`],
//! or comes back later as an obstacle on a row. Memory does not grow with the number of rows: they spill to disk.

mod authors;
mod census;
mod conflict;
mod coverage;
mod culprits;
mod delta;
mod family;
mod filter;
mod fold;
pub mod groups;
mod hash_file;
mod lens;
mod lineage;
mod loss;
mod migration;
mod names;
mod net;
mod past;
mod projection;
mod renumber;
pub mod replay;
mod roles;
mod row;
mod scan;
pub mod schema;
mod selected;
mod selection;
mod shape;
mod spill;
mod steps;
mod store;
mod track;
pub mod unknown;

pub use census::Copies;
pub use conflict::{Conflict, ConflictKind, Policy, Settled};
pub use coverage::{check_gaps, exposed_tables, require_start, unseen_changes};
pub use culprits::{Clue, find_culprits};
pub use delta::supports_delta;
pub use filter::{Filter, Selector};
pub use fold::{Fold, Followed};
pub use hash_file::HashFile;
pub use lens::{Backup, Conversion, Converter, Lens};
pub use lineage::{Lineage, Link};
pub use migration::version_tables;
pub use names::{column_names, resolve_columns, resolve_tables, table_names};
pub use net::{Net, NetChange};
pub use past::Past;
pub use projection::Shapes;
pub use renumber::Renumbering;
pub use roles::Roles;
pub use row::{Row, Rules, Verdict};
pub use scan::{Detail, Hit, Predicates};
pub use selected::{Selected, command};
pub use selection::{Selection, not_a_password, one_or_many};
pub use shape::{Placement, Shape};
pub use steps::Item;
pub use store::{RowId, Store};
