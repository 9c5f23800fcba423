//! Tables, columns and keys that took the place of others, where the journal says enough for an undo to follow that.
//!
//! What is not found here is left to `doubt`.

mod copied_tables;
mod recoded_keys;
mod traded_names;

use std::path::Path;

use tokio_util::sync::CancellationToken;

pub use self::copied_tables::CopiedTables;
use self::copied_tables::ReadTable;
pub use self::recoded_keys::RecodedKeys;
pub use self::traded_names::TradedNames;
use crate::ddl::WantedSchema;
use crate::error::Result;
use crate::model::Oid;
use crate::repair::EventClasses;

#[derive(Default)]
pub struct Replacements {
    pub copies: CopiedTables,
    pub trades: TradedNames,
    pub keys: RecodedKeys,
}

impl Replacements {
    /// `damaged` are the tables whose rows the selection changed.
    pub fn find(
        wanted_schema: &WantedSchema,
        (classes, damaged): (&EventClasses, &[Oid]),
        read: ReadTable,
        scratch: &Path,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        Ok(Self {
            copies: CopiedTables::find(&wanted_schema.view, classes, damaged, read)?,
            trades: TradedNames::find(wanted_schema, classes)?,
            keys: RecodedKeys::find(wanted_schema, classes, scratch, cancel)?,
        })
    }
}
