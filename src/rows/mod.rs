//! Row images across schema changes.
//!
//! The journal has each row in the columns of its time. `mapping` says what the tables are taken to be, `projection`
//! brings an image of any age into that shape, and `steps` gives a transaction as steps in the lives of rows. `past`
//! rebuilds a whole table from a copy and the journal. `replacements` finds what has taken the place of a table or a column.

mod conversion;
mod family;
mod mapping;
mod net;
mod past;
mod projection;
mod replacements;
mod saved;
mod steps;
mod track;

pub use conversion::{Conversion, Converter};
pub use mapping::{Backup, SchemaMapping};
pub use net::{NetChange, NetChanges};
pub use past::TableAsOf;
pub use projection::{TableShapes, Unasked, require_certain};
pub use replacements::{CarriedValue, Carry, Replacements, ShadowTable, copied, copied_columns};
pub use saved::SavedTable;
pub use steps::{Item, LiveChange, Step};
pub use track::{ColumnChange, ColumnHistory, labels, relabel_array};
