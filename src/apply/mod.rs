//! Runs a plan in a database, and answers the planner's questions.
//!
//! Repairs are copied into temporary tables, matched to their live rows, checked against every constraint, and
//! written with a few statements for each table. Writes run with `session_replication_role = replica`, since the
//! effects of triggers and cascades are in the journal already. That also turns off foreign keys and deferrable
//! constraints, which is why `checks` exists.

mod backup;
mod checks;
mod convert;
mod ddl_script;
mod direct;
mod encoder;
mod evaluator;
mod expression;
mod locate;
mod metadata;
mod probes;
mod psql;
mod replica_triggers;
mod rights;
mod stage;
mod write;

pub use backup::RestoredBackup;
pub use checks::Violation;
pub use convert::Conversions;
pub use ddl_script::{roles, run_all, run_ddl};
pub use evaluator::{Resolver, SqlEvaluator, count_copies, written_by};
pub use expression::RowExpression;
pub use locate::Locking;
pub use metadata::{TableMetadata, printed};
pub use psql::unwritten_guard;
pub use stage::{Repairs, Stage, Table};
pub use write::{TableLock, as_refusal};
