//! Finds the row that a change hit: one of the batch, a diverged one, or one that is in the target as the source has it.

use super::{Context, Found, Mode, PLAIN, RedoFold};
use crate::error::Result;
use crate::model::{Image, Xid};
use crate::redo::plan::binding::Binding;
use crate::redo::plan::diverged::{DivergedRows, Identity};
use crate::redo::plan::row::Row;
use crate::repair::RowIdentity;
use crate::rows::Step;

impl RedoFold {
    pub fn queued(&mut self, key: u128) -> Result<Option<Found>> {
        while let Some((id, _)) = self.store.ends(key)? {
            let row = self.store.load(id)?;
            if !row.gone {
                return Ok(Some((Some((id, key)), row)));
            }
            self.store.pop(key)?;
        }
        Ok(None)
    }

    /// The row of the batch that has this key, or else the diverged one.
    pub fn candidate(&mut self, diverged: &mut DivergedRows, key: u128) -> Result<Option<Found>> {
        if let found @ Some(_) = self.queued(key)? {
            return Ok(found);
        }
        let found = if diverged.is_empty() {
            None
        } else {
            diverged.find(key, self.cursors.get(&key).copied(), &self.taken)?
        };
        Ok(found.map(|(id, row)| (None, Row { diverged_row: Some(id), ..row })))
    }

    /// Had the work that was left out never run, a change would have hit a row that really looks like its image.
    pub fn has_spare(&mut self, cx: &mut Context, binding: &Binding, before: &Image, key: u128) -> Result<bool> {
        let Some(target_table) = binding.target_table() else { return Ok(false) };
        let claimed = cx.diverged.claims(key)? + self.claims.get(key)? as i64;
        Ok(cx.target_catalog.count(binding, target_table.look(before)).is_some_and(|count| count > claimed))
    }

    pub fn claim(&mut self, key: u128, by: i64) -> Result<()> {
        let claims = self.claims.get(key)? as i64 + by;
        Ok(self.claims.set(key, claims as u64)?)
    }

    pub fn find(
        &mut self,
        cx: &mut Context,
        binding: &Binding,
        identity: &Identity,
        step: &Step,
        xid: Xid,
    ) -> Result<Option<Found>> {
        let Some(before) = &step.before else { return Ok(None) };
        let key = identity.key(before);
        let plain = if identity.following == RowIdentity::Image { self.queued(key ^ PLAIN)? } else { None };
        let Some((place, mut row)) = self.candidate(cx.diverged, key)? else { return Ok(plain) };
        let doubtful = match identity.following {
            RowIdentity::Key => false,
            RowIdentity::DeferrableKey => row.last_xid == xid && row.diverged(&binding.watched),
            RowIdentity::Image => true,
        };
        if doubtful && self.mode == Mode::Live && (plain.is_some() || self.has_spare(cx, binding, before, key)?) {
            self.ledger.spares.insert(step.id);
        }
        if doubtful && self.ledger.spares.has(step.id) {
            return Ok(plain);
        }
        if let Some(diverged_row) = row.diverged_row
            && place.is_none()
        {
            self.taken.insert(diverged_row);
            self.cursors.extend((identity.following == RowIdentity::Image).then_some((key, diverged_row)));
        }
        row.learn(before);
        if row.unborn && identity.following == RowIdentity::Key {
            row.displaced = cx.diverged.claims(key)? + self.claims.get(key)? as i64 > 0;
        }
        Ok(Some((place, row)))
    }
}
