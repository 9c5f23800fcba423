//! Takes off a target's lists what a comparison has made up for.

use roaring::RoaringTreemap;
use tokio_util::sync::CancellationToken;

use super::RedoService;
use super::documents::RedoOptions;
use super::peer::paired;
use super::records::Progress;
use super::replay::Replay;
use crate::error::Result;
use crate::model::{Lsn, NodeId, Oid, Relay};

pub struct EqualTables {
    /// The target's, when it was compared.
    pub progress: Progress,
    /// The top of each in the source and in the target.
    pub tables: Vec<(Oid, Oid)>,
    /// The target's own position by then.
    pub before: Lsn,
    pub is_repair: bool,
    /// The target's tables in which a repair wrote rows.
    pub rewritten: Vec<Oid>,
}

impl RedoService {
    /// The changes of ours that a peer lacks, or did until the last repair.
    pub fn lacked_by(&self, peer: NodeId) -> Result<RoaringTreemap> {
        let records = self.group.followers().into_keys().filter_map(|id| self.records.get(&id));
        let mut ids = RoaringTreemap::new();
        for record in records.filter(|own| own.progress.two_way.as_ref().is_some_and(|told| told.peer == Some(peer))) {
            let (_, ledger) = self.records.current(record)?;
            ids |= ledger.pending().ids() | ledger.discarded.ids() | ledger.repaired.ids();
        }
        Ok(ids)
    }

    /// No follower of ours may be writing to the target. One in reverse hears of it from its journal.
    pub fn forgive(&self, target: &str, equal: &EqualTables, cancel: &CancellationToken) -> Result<()> {
        let Some(record) = self.records.get(&equal.progress.id) else { return Ok(()) };
        let options = RedoOptions { target: target.into(), ..record.options };
        let view = self.capture.journal.view();
        let mut replay = Replay::open(self, &options, &view, false, cancel)?;
        let (ours, tables): (Vec<_>, Vec<_>) = equal.tables.iter().copied().unzip();
        replay.begin()?;
        replay.ledger.forgive(&view, &ours, equal.progress.position.next, (equal.is_repair, None))?;
        if let Some(pairing) = &mut replay.pairing {
            pairing.turn.is_writing = true;
            let (before, is_repair, rewritten) = (equal.before, equal.is_repair, equal.rewritten.clone());
            let note = Relay::Compared { by: pairing.own, tables, before, is_repair, rewritten };
            paired::relay(&replay.session, &[note])?;
        }
        replay.commit()
    }
}
