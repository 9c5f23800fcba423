//! The vocabulary that every other module shares. No I/O.

mod activity;
pub mod array;
mod catalog;
mod change;
mod change_set;
mod clock;
pub mod connection_string;
pub mod copy_text;
mod encoding;
mod excluded_columns;
pub mod keywords;
pub mod name;
mod object;
mod object_history;
mod position;
mod properties;
pub mod relay;
mod retyping;
mod rope;
pub mod run_as;
mod schema_change;
mod sent_row;
pub mod session_settings;
mod spool;
pub mod sql;
pub mod statement;
mod text;
pub mod time;
mod trigger_code;
pub mod words;

pub use activity::{Activity, Author, Changed, ColumnWatch, Tally, Uniform, Work};
pub use catalog::{Catalog, ColumnDef, KeyDef, Scope, TableDef, Version};
pub use change::{
    Counts, EventId, FIRST_USER_OID, Gap, Image, Layout, LayoutColumn, Mark, Note, OID_TYPE, Oid, Op, RowChange,
    Transaction, Value, ascii, image_size, without_scale,
};
pub use change_set::{ChangeSet, any_within, enclosing};
pub use clock::{Clock, NodeId};
pub use encoding::{Encoding, UNTRANSLATABLE};
pub use excluded_columns::{ColumnRule, ExcludedColumns, WITHHELD, WITHHELD_NEW, is_withheld, withhold};
pub use object::{FOREIGN, Object, ObjectId, ObjectKind};
pub use object_history::{Objects, State, UnseenChange};
pub use position::{Lsn, Snapshot, Xid};
pub use properties::Properties;
pub use relay::{Delivery, Relay, Standing};
pub use retyping::{QueryCursor, Retyping};
pub use rope::Rope;
pub use schema_change::{CatalogRow, Command, Dropped, SchemaChange, Writers};
pub use sent_row::{Reference, SentRow, hash};
pub use session_settings::SessionSettings;
pub use spool::Spool;
pub use text::Text;
pub use trigger_code::{Named, TriggerCode, Triggers};

/// How a command ended. For a preview or a dry run, how the real one would.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Complete,
    #[default]
    Failed,
    /// Nothing changed.
    Refused,
    /// Done, with something left out and listed.
    Partial,
}
