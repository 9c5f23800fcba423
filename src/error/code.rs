//! Every code that an error, a warning or a finding of `doctor` can carry. Users branch on them, so none is renamed.

use strum::AsRefStr;

/// Each comment is the code's line in docs/errors.md.
#[derive(Clone, Copy, Debug, PartialEq, Eq, AsRefStr)]
#[cfg_attr(test, derive(strum::EnumIter, strum::EnumMessage))]
#[strum(serialize_all = "snake_case")]
#[allow(clippy::enum_variant_names, reason = "`unknown_code` is a name that users see")]
pub enum Code {
    /// The target has already applied work that the redo should stop before or leave out.
    AlreadyApplied,
    /// The database is protected already.
    AlreadyProtected,
    /// The selected work is undone already.
    AlreadyUndone,
    /// A table was altered on both sides at once.
    AlteredTwice,
    /// Several migrations have that name.
    AmbiguousMigration,
    /// The name fits several tables.
    AmbiguousTable,
    /// Several targets have changes set aside, and none was named.
    AmbiguousTarget,
    /// The backup or the WAL of a rescue belongs to another cluster.
    AnotherCluster,
    /// The data directory, a URL or the target belongs to another database.
    AnotherDatabase,
    /// The slot uses another output plugin.
    AnotherPlugin,
    /// The database is protected through another slot.
    AnotherSlot,
    /// The archive is being written, but has fallen behind.
    ArchiveBehind,
    /// An object that the archive cannot do without is missing or damaged.
    ArchiveDamaged,
    /// Another walback is alive, and writes to that archive.
    ArchiveInUse,
    /// The archive no longer has what this data directory wrote there.
    ArchiveLost,
    /// The slot has discarded WAL that the archive lacks, so only the local disk has those changes.
    ArchiveOutrun,
    /// Another data directory has taken over the archive, and this one is out of date.
    ArchiveTaken,
    /// Some tables lack the trigger that records who wrote.
    AttributionMissing,
    /// Changes wait until the target has those of another peer.
    AwaitsPeer,
    /// Changes wait for the other side's schema change.
    AwaitsSchemaChange,
    /// The backfill of a new column has missed rows from a peer.
    BackfillMissed,
    /// The backup of a rescue ends after the damage began.
    BackupTooNew,
    /// The database of `--from-copy` cannot be used.
    BadBackup,
    /// The batch size or rate cannot be used.
    BadBatch,
    /// The request's body cannot be read.
    BadBody,
    /// The column or the expression of `--carry` cannot be used.
    BadCarry,
    /// A server's certificate is not trusted.
    BadCertificate,
    /// A connection string cannot be read.
    BadConnectionString,
    /// The cursor is not one that the list gave out.
    BadCursor,
    /// `--delta` names a column that cannot be treated as a sum.
    BadDelta,
    /// A length of time cannot be read.
    BadDuration,
    /// The backup, the WAL or a copy of a rescue cannot be used.
    BadEvidence,
    /// That column cannot be excluded.
    BadExclusion,
    /// The export's options do not go together, or its output is in the way.
    BadExport,
    /// A report's file cannot be written.
    BadFile,
    /// `--fill` cannot be used, or its expression fails.
    BadFill,
    /// A group of `--except` is empty or cannot be read.
    BadGroup,
    /// The values do not name a row of the table.
    BadKey,
    /// The key file cannot be read, made or used.
    BadKeyFile,
    /// A first load was asked for with options that it cannot honour.
    BadLoad,
    /// An LSN cannot be read.
    BadLsn,
    /// The map cannot be used.
    BadMap,
    /// The column of `--merge` cannot be used.
    BadMerge,
    /// A name or a pattern cannot be read.
    BadName,
    /// An operation is unknown.
    BadOp,
    /// A parameter cannot be read.
    BadParameter,
    /// A policy for collisions cannot be read.
    BadPolicy,
    /// A condition on rows cannot be evaluated.
    BadPredicate,
    /// The table cannot be renumbered.
    BadRenumber,
    /// The resolver is missing, or does not fit its table.
    BadResolver,
    /// The standing rules have a mistake.
    BadRules,
    /// The schema of `--save-later` cannot be used.
    BadSaveLater,
    /// A slot cannot have that name.
    BadSlotName,
    /// The URL or the settings of an archive or a lake cannot be used.
    BadStore,
    /// The replication stream, or an export's, cannot be read.
    BadStream,
    /// `--named-target` cannot be read.
    BadTarget,
    /// A time cannot be read, or has not come.
    BadTime,
    /// A certificate or key file cannot be used.
    BadTlsFile,
    /// A token cannot be used.
    BadToken,
    /// A two-way follower cannot have that option.
    BadTwoWay,
    /// A URL of `--notify` cannot be used.
    BadWebhook,
    /// A transaction id cannot be read.
    BadXid,
    /// The selection or the copy is older than the journal.
    BeforeProtection,
    /// The run would do more than the plan showed when it was approved.
    BeyondApproval,
    /// The selection or the copy is newer than the journal.
    BeyondJournal,
    /// The job was cancelled.
    Cancelled,
    /// `serve` cannot listen on its address.
    CannotListen,
    /// The role cannot take table copies or points.
    CannotRead,
    /// The role cannot repair some tables.
    CannotWrite,
    /// Capture is too far behind the source.
    CaptureLags,
    /// Changes could travel in a circle.
    Circle,
    /// The rehearsal's protection could not be removed.
    CleanupFailed,
    /// Collisions cannot be settled in a table whose key is missing or deferrable.
    CollisionsUnseen,
    /// A table has a column for which the CSV has no place.
    ColumnsChanged,
    /// The migration or the backup command failed.
    CommandFailed,
    /// A column that comes back cannot have its place in its table.
    ColumnOrder,
    /// A command for a follower went with a data directory, before its archive had it.
    CommandLost,
    /// The target cannot take a schema change or a TRUNCATE.
    CommandRejected,
    /// Commits on the source wait for `serve`, as its synchronous standby.
    CommitsWait,
    /// Later work conflicts with the undo.
    Conflicts,
    /// The repair would break a constraint.
    Constraint,
    /// PostgreSQL cannot be started in a container.
    #[cfg_attr(not(feature = "testcontainers"), allow(dead_code))]
    ContainerFailed,
    /// A table copy is damaged.
    CopyDamaged,
    /// The copy or backup does not fit the journal.
    CopyDisagrees,
    /// Another process has the data directory open.
    DataDirInUse,
    /// The data directory cannot be used.
    DataDirUnusable,
    /// The migration destroys data.
    DataLoss,
    /// PostgreSQL reported an error, which the detail quotes.
    DatabaseError,
    /// Others are using the database, and a rehearsal would take back their writes.
    DatabaseInUse,
    /// The demo failed.
    DemoFailed,
    /// The journal cannot tell which of a trigger's writes belong to the selected rows.
    DependentsUnclear,
    /// The history, copy or change has been discarded.
    Discarded,
    /// The data directory's disk is full.
    DiskFull,
    /// Copies, points and plans take up most of `--max-disk`.
    DiskLimitCrowded,
    /// The data directory's disk is nearly full.
    DiskLow,
    /// The down migration failed.
    DownFailed,
    /// The selection ends before it starts.
    EmptyRange,
    /// An erasure was cut short, and `serve` has yet to finish it.
    Erasing,
    /// The CSV would have a cell that a spreadsheet runs as a formula.
    Formula,
    /// The journal lacks a stretch of the source's history.
    Gap,
    /// The follower is paused or delayed, and has work waiting.
    HeldBack,
    /// `--max-disk` has cut the history short.
    HistoryCut,
    /// An event trigger or publication of walback's is missing or disabled.
    InstallationDamaged,
    /// walback met a fault of its own.
    Internal,
    /// A job or a rehearsal was cut off.
    Interrupted,
    /// A file cannot be read or written.
    Io,
    /// The work cannot be taken back exactly.
    Irreversible,
    /// The journal is damaged.
    JournalDamaged,
    /// The database kept changing under the repair.
    KeepsChanging,
    /// The data directory is encrypted, and no key file was given.
    KeyMissing,
    /// The `Idempotency-Key` came with another request before.
    KeyReused,
    /// That is the last admin's token.
    LastAdmin,
    /// The record of what was left out of the target is gone.
    LedgerLost,
    /// The undo would have held its locks for too long.
    LockTimeExceeded,
    /// Another session holds a lock that is needed, or wrote a row first.
    Locked,
    /// The server refused the login.
    LoginRefused,
    /// A group matches none of the work.
    MatchesNothing,
    /// The journal cannot tell which transactions make up the migration.
    MigrationUnclear,
    /// The role lacks a right.
    MissingRight,
    /// A point or follower has that name already.
    NameTaken,
    /// Only an admin's token may do that.
    NeedsAdmin,
    /// The selection cannot be evaluated without the source.
    NeedsSource,
    /// The journal does not say who changed the rows.
    NoAttribution,
    /// The migration changed nothing.
    NoChange,
    /// Rows or values cannot be rebuilt without a table copy.
    NoCopy,
    /// Without event triggers, schema changes cannot be undone or redone.
    NoEventTriggers,
    /// The server has no free replication slot.
    NoFreeSlot,
    /// No throwaway server can be started on this machine.
    NoPostgres,
    /// Nothing follows the target in reverse.
    NoReverse,
    /// There is no room for a table copy.
    NoRoom,
    /// Only an undo can be written as SQL.
    NoScript,
    /// A selection is needed.
    NoSelection,
    /// The selection does not say where the bad work starts.
    NoStart,
    /// The database does not exist.
    NoSuchDatabase,
    /// The plan needs the approval of another token.
    NotApproved,
    /// The plan needs a target.
    NoTarget,
    /// This build lacks the feature for that.
    NotBuiltIn,
    /// The data directory is not encrypted.
    NotEncrypted,
    /// `serve` has `--synchronous`, and commits do not wait for it.
    NotSynchronous,
    /// The plan was refused, so it showed nothing that could be approved.
    NothingToApprove,
    /// Notifications cannot be delivered.
    NotifyFailed,
    /// The server allows no replication connection.
    NoWalSender,
    /// The directory was not made by `walback demo --keep`.
    NotADemo,
    /// The follower has not caught up in time.
    NotCaughtUp,
    /// A table cannot be compared.
    NotComparable,
    /// The question was not answered with yes.
    NotConfirmed,
    /// Some tables, settings or schema changes do not reach the target.
    NotFollowed,
    /// Some of the target's tables are not followed in reverse.
    NotFollowedBack,
    /// This undo cannot run in batches.
    NotInBatches,
    /// The catalog after the repair was not as it should be, so the repair was rolled back.
    NotProved,
    /// The data directory holds no journal.
    NotInitialised,
    /// The database is not protected.
    NotProtected,
    /// walback keeps no copy of the database for the point.
    NotSaved,
    /// The slot is not streaming.
    NotStreaming,
    /// A value has no equivalent in UTF-8, or a text none in the database's encoding.
    NotUnicode,
    /// The selection matches no work.
    NothingSelected,
    /// The data directory or the archive was read without `serve`, so it may lack later work.
    Offline,
    /// An older `serve` must stop before the upgrade.
    OlderServeRunning,
    /// Later migrations would stay applied.
    OutOfOrder,
    /// It is not known whether the commit took place.
    OutcomeUnknown,
    /// The repair cannot be made with only the rights of the table's owner.
    OwnerLacksRight,
    /// A plan cannot be approved by the token that made it.
    OwnPlan,
    /// The selection takes only a part of an earlier undo.
    PartOfAnUndo,
    /// A follower's password stays out of an archive that is not encrypted.
    PasswordNotArchived,
    /// A peer is protected by an earlier walback.
    PeerOutdated,
    /// A peer does not get the changes of another.
    PeerUnreached,
    /// Work that came from a peer could be taken back twice.
    PeersWork,
    /// The address is not loopback, and has no TLS.
    PlainHttp,
    /// The server cannot load the output plugin, or does not allow it.
    PluginMissing,
    /// The output plugin would lose values.
    PluginUnfit,
    /// A point from before a column was excluded still has its values.
    PointHoldsExcluded,
    /// The journal no longer goes back to the point.
    PointOutrun,
    /// The two followers settle collisions differently.
    PoliciesDiffer,
    /// The connection goes through a pooler.
    Pooler,
    /// A viewer's token may not do that.
    ReadOnly,
    /// A scratch server of a rescue did not reach its target.
    RecoveryFailed,
    /// Later writes have put back values that an undo took out.
    Relapse,
    /// A third node has repaired one of two peers.
    RepairedByAnother,
    /// A resolver raised an error.
    ResolverFailed,
    /// Old history cannot be discarded.
    RetentionFailed,
    /// The target may have writes that it has yet to send.
    ReverseBehind,
    /// The follower in reverse is not running.
    ReverseStopped,
    /// The target's server lacks a role that the restored objects need.
    RoleMissing,
    /// A scheduled point could not be taken.
    ScheduleFailed,
    /// The schema changed while a point's copy was taken.
    SchemaBusy,
    /// The rows cannot be followed through a later schema change.
    SchemaChanged,
    /// The database rejects a schema change of the repair.
    SchemaRejected,
    /// The database has a schema named `walback` that walback did not make.
    SchemaTaken,
    /// The selection also matches an earlier repair.
    SelectsAnUndo,
    /// Both sides can draw the same value from a sequence.
    SequencesCollide,
    /// `serve` does not answer.
    ServeUnreachable,
    /// The server is older than PostgreSQL 14.
    ServerTooOld,
    /// The server is newer than the versions that walback was tested with.
    ServerUntested,
    /// Changes that did not fit the target are set aside.
    SetAside,
    /// Two migrations share a transaction, and only one is selected.
    SharedTransaction,
    /// The slot is filling the source's disk.
    SlotEndangersDisk,
    /// Another process is reading the slot.
    SlotInUse,
    /// The server will soon invalidate the slot.
    SlotNearLimit,
    /// Nothing bounds the WAL that the slot keeps.
    SlotUnbounded,
    /// A slot of that name exists, and cannot be used.
    SlotUnfit,
    /// A database cannot be reached.
    SourceUnreachable,
    /// The source is still being written during a switchover.
    SourceWritten,
    /// The server is in recovery.
    Standby,
    /// The target has a position of its own, so `--start-at` is refused.
    StartKnown,
    /// It is not known how much of the source's history the target holds.
    StartUnknown,
    /// The object store refuses the credentials.
    StoreRefused,
    /// The object store ignores conditional writes.
    StoreUnfit,
    /// The object store or the folder is down, too slow or missing.
    StoreUnreachable,
    /// Another redo or follower is writing to the target.
    TargetBusy,
    /// The target is the source.
    TargetIsSource,
    /// The target has been replaced, or its position has changed since the plan.
    TargetMoved,
    /// The target of a restore is not empty.
    TargetNotEmpty,
    /// The target cannot be reached.
    TargetUnreachable,
    /// A time names no zone, and the zone is in doubt.
    TimeNeedsZone,
    /// The history of the live server does not lead through the backup.
    TimelineChanged,
    /// Too many sign-in codes are unused.
    TooManyCodes,
    /// Too many exports are running.
    TooManyExports,
    /// Too many jobs are unfinished.
    TooManyJobs,
    /// A row is larger than walback holds in memory.
    TooLarge,
    /// The undo would write more rows than allowed.
    TooManyRows,
    /// `pg_dump` or `pg_restore` failed.
    ToolFailed,
    /// No `pg_dump` or `pg_restore` is new enough.
    ToolMissing,
    /// The traffic command failed, or changed more than rows.
    TrafficFailed,
    /// The token is missing or wrong.
    Unauthorized,
    /// That change is not set aside.
    UnknownChange,
    /// The sign-in link has been used, or has expired.
    UnknownCode,
    /// There is no such column.
    UnknownColumn,
    /// A parameter or field is unknown.
    UnknownField,
    /// There is no such follower.
    UnknownFollower,
    /// A newer walback wrote the data directory or the schema.
    UnknownFormat,
    /// There is no such job.
    UnknownJob,
    /// No transaction has that label.
    UnknownLabel,
    /// The journal has no such migration.
    UnknownMigration,
    /// There is no such plan.
    UnknownPlan,
    /// There is no such point.
    UnknownPoint,
    /// There is no such route.
    UnknownRoute,
    /// No row in the history has that key.
    UnknownRow,
    /// There is no such schema.
    UnknownSchema,
    /// There is no such table, or was none at that time.
    UnknownTable,
    /// There is no such target.
    UnknownTarget,
    /// There is no token of that name.
    UnknownToken,
    /// The journal has no such transaction.
    UnknownXid,
    /// A table is not protected.
    UnprotectedTable,
    /// The schema was changed without an event trigger reporting it.
    UnseenChange,
    /// Stored data cannot be read.
    UnreadableData,
    /// A collision has yet to be settled, or cannot be.
    Unsettled,
    /// An older walback installed the schema.
    UpgradeNeeded,
    /// The command line cannot be read.
    Usage,
    /// A value was lost on its way to the journal.
    ValueLost,
    /// A schema change gave rows new values, which cannot be brought to the target.
    ValuesUnknown,
    /// `wal_level` is not `logical`.
    WalLevel,
    /// A WAL file that a rescue needs is missing or damaged.
    WalMissing,
    /// A table did not take the repair as it was written.
    WriteDiverted,
    /// The key file does not open the data directory, or an encrypted file was altered.
    WrongKey,
    /// The route takes another method.
    WrongMethod,
    /// The password is wrong or missing.
    WrongPassword,
    /// The backup of a rescue is of another major version, or its server is not installed.
    WrongVersion,
}

#[cfg(test)]
mod tests {
    use strum::{EnumMessage, IntoEnumIterator};

    use super::Code;

    const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/errors.md");
    const TABLE_HEAD: &str = "| Code | Meaning |\n|---|---|\n";

    #[test]
    fn the_docs_list_every_code() {
        let row = |code: Code| format!("| `{}` | {} |\n", code.as_ref(), code.get_documentation().unwrap());
        let rows: String = Code::iter().map(row).collect();
        let page = std::fs::read_to_string(PAGE).unwrap();
        let (introduction, listed) = page.split_once(TABLE_HEAD).unwrap();
        if listed != rows && std::env::var_os("WRITE_DOCS").is_some() {
            std::fs::write(PAGE, format!("{introduction}{TABLE_HEAD}{rows}")).unwrap();
        } else {
            assert!(listed == rows, "docs/errors.md is out of date: run `WRITE_DOCS=1 make check`");
        }
    }
}
