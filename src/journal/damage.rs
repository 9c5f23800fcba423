//! Finds damaged blocks, and turns the spans that hold them into gaps.
//!
//! A reader that meets damage fails, and quarantines the span. Views from then on skip it and have the gap instead;
//! older ones keep failing, so none sees a hole without its gap.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use super::frame::{Frame, is_damage};
use super::writer::ZEROS_AHEAD;
use super::{Fault, Journal, Span, View, Window, horizon, segment};
use crate::error::{Code, Error, Result};
use crate::model::{Gap, Lsn, Outcome};
use crate::vault;

/// A span as far as it went when it was found damaged.
#[derive(Clone, Serialize, Deserialize)]
pub struct Quarantine {
    pub segment: u64,
    pub bytes: Range<u64>,
    pub gap: Gap,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Verification {
    /// `failed` if there is a fault.
    pub outcome: Outcome,
    pub segments: u64,
    pub copies: u64,
    pub bytes: u64,
    /// Of the archive. Null without one.
    pub archive_files: Option<u64>,
    pub archive_bytes: Option<u64>,
    pub faults: Vec<Fault>,
    /// All of the journal's, whatever their cause.
    pub gaps: Vec<Gap>,
}

fn record(segments: &Path) -> PathBuf {
    segments.join("damage.json")
}

/// A record that cannot be read is no loss: the damage is found again.
pub(super) fn load(segments: &Path) -> Vec<Quarantine> {
    vault::load(&record(segments)).unwrap_or_default()
}

pub(super) fn save(segments: &Path, all: &[Quarantine]) -> Result<()> {
    vault::save(&record(segments), &all)
}

fn ends_in_zeros(file: &File, bytes: Range<u64>) -> Result<bool> {
    let mut rest = vec![0; (bytes.end - bytes.start).min(ZEROS_AHEAD as u64 + 1) as usize];
    file.read_exact_at(&mut rest, bytes.start)?;
    Ok(rest.len() <= ZEROS_AHEAD && rest.iter().all(|byte| *byte == 0))
}

/// The offset of the first damaged block. With `may_be_torn`, a last block that is cut short is none, nor are
/// zeros up to the end.
fn first_damage(file: &File, bytes: Range<u64>, may_be_torn: bool) -> Result<Option<u64>> {
    let mut offset = bytes.start;
    while offset < bytes.end {
        let frame = Frame::at(file, offset);
        let end = frame.as_ref().map_or(offset + super::frame::HEADER as u64, Frame::end);
        match frame.and_then(|frame| frame.check(file)) {
            Ok(()) => offset = end,
            Err(error) if is_damage(&error) => {
                let is_torn = || Ok::<_, Error>(end > bytes.end || ends_in_zeros(file, offset..bytes.end)?);
                return Ok((!(may_be_torn && is_torn()?)).then_some(offset));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

impl Journal {
    fn quarantine_damaged(&self, span: &Span) {
        let reason = format!("{} is damaged", self.segment_path(span.segment).display());
        self.quarantine(std::slice::from_ref(span), &reason);
    }

    /// Makes one gap of spans that follow each other.
    pub(super) fn quarantine(&self, spans: &[Span], reason: &str) {
        let mut head = self.head.write().expect("a reader panicked");
        let is_known = |span: &&Span| {
            let mut own = head.quarantined.iter().filter(|known| known.segment == span.segment);
            own.any(|known| known.bytes.start == span.bytes.start && known.bytes.end >= span.bytes.end)
        };
        let spans: Vec<&Span> = spans.iter().filter(|span| !is_known(span)).collect();
        let Some((first, last)) = spans.first().zip(spans.last()) else { return };
        let gap = Gap {
            from_lsn: *first.lsns.start(),
            to_lsn: Lsn(last.lsns.end().0 + 1),
            until: chrono::DateTime::from_timestamp_micros(last.micros.end() + 1).unwrap_or_default(),
            reason: reason.into(),
        };
        tracing::error!("gap from LSN {} to {}: {}", gap.from_lsn, gap.to_lsn, gap.reason);
        Arc::make_mut(&mut head.history).absorb(&[], std::slice::from_ref(&gap));
        let own = |span: &&Span| Quarantine { segment: span.segment, bytes: span.bytes.clone(), gap: gap.clone() };
        Arc::make_mut(&mut head.quarantined).extend(spans.iter().map(own));
        if let Some(Err(error)) = self.is_owned.then(|| save(&self.segments, &head.quarantined)) {
            tracing::warn!("the damage cannot be recorded, and will have to be found again: {error}");
        }
    }

    /// Passes on an error from reading at this offset.
    pub(super) fn met(self: &Arc<Self>, error: Error, segment: u64, offset: u64) -> Error {
        match is_damage(&error).then(|| self.storage.mend(&self.segment_path(segment))) {
            Some(Ok(true)) => Error::stale("a damaged part of the journal has been mended from the archive"),
            Some(Ok(false)) => {
                let mut spans = self.view().stored_spans(&Window::default()).into_iter().flatten().flatten();
                spans
                    .find(|span| span.segment == segment && span.bytes.contains(&offset))
                    .inspect(|span| self.quarantine_damaged(span));
                error
            }
            Some(Err(unmended)) => unmended,
            None => error,
        }
    }
}

impl View {
    /// Checks every checksum of the segments and the table copies, and of the archive.
    pub fn verify(&self, cancel: &CancellationToken) -> Result<Verification> {
        let journal = self.journal();
        let archive = journal.storage.verify(cancel)?;
        let (archive_files, archive_bytes) = archive.as_ref().map(|own| (own.files, own.bytes)).unzip();
        let super::Checked { faults, cold, .. } = archive.unwrap_or_default();
        let mut found = Verification { archive_files, archive_bytes, faults, ..Verification::default() };
        let mut spans = self.stored_spans(&Window::default())?.collect::<Result<Vec<_>>>()?.into_iter().peekable();
        let written = self.extents();
        let mut numbers = journal.segment_numbers()?;
        numbers.retain(|number| !journal.is_owned || written.last_key_value().is_some_and(|(last, _)| number <= last));
        numbers.retain(|number| *number >= self.horizon().segment);
        numbers.extend(written.keys());
        numbers.sort_unstable();
        numbers.dedup();
        for &number in &numbers {
            let path = journal.segment_path(number);
            let is_last = Some(&number) == numbers.last();
            let mut fault =
                |offset, effect: String| found.faults.push(Fault { file: path.display().to_string(), offset, effect });
            let own: Vec<Span> = std::iter::from_fn(|| spans.next_if(|span| span.segment == number)).collect();
            if cold.contains(&path) {
                found.segments += 1;
                found.bytes += journal.storage.length(&path).unwrap_or_default();
                continue;
            }
            let file = match journal.storage.open(&path) {
                Err(_) if number < journal.view().horizon().segment => continue,
                Err(why) if why.kind() == ErrorKind::NotFound => {
                    own.iter().for_each(|span| journal.quarantine_damaged(span));
                    fault(None, "it is missing, and its transactions are a gap".into());
                    continue;
                }
                opened => opened?,
            };
            written.get(&number).map(|extent| journal.open_segment(number, extent.generation)).transpose()?;
            let length = file.metadata()?.len();
            let mut magic = [0; 8];
            if file.read_exact_at(&mut magic, 0).is_ok() && magic != *segment::MAGIC {
                fault(Some(0), "no transaction is lost".into());
            }
            let mut offset = segment::MAGIC.len() as u64;
            for span in &own {
                if cancel.is_cancelled() {
                    return Err(Error::cancelled());
                }
                first_damage(&file, offset..span.bytes.start, false)?
                    .inspect(|at| fault(Some(*at), "no transaction is lost".into()));
                if let Some(at) = first_damage(&file, span.bytes.clone(), false)? {
                    journal.quarantine_damaged(span);
                    fault(
                        Some(at),
                        format!("the transactions from LSN {} to {} are a gap", span.lsns.start(), span.lsns.end()),
                    );
                }
                offset = span.bytes.end;
            }
            // The writer may be appending to the last one, and a sealed one ends with the offset of its summary.
            let end = match written.get(&number) {
                Some(written) if is_last && journal.is_owned => written.bytes,
                _ => length.saturating_sub(if is_last { 0 } else { 8 }),
            };
            let effect = "whatever transactions lie after it in this file are a gap, from the next start of `serve` at the latest";
            first_damage(&file, offset..end, is_last)?.inspect(|at| fault(Some(*at), effect.into()));
            found.segments += 1;
            found.bytes += length;
        }
        if horizon::Remains::load(&journal.segments)?.is_none() {
            let effect = "from the next start of `serve` the discarded history counts as a gap";
            let file = horizon::path(&journal.segments).display().to_string();
            found.faults.push(Fault { file, offset: Some(0), effect: effect.into() });
        }
        for copy in self.copies().all() {
            let go_on = |_| if cancel.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) };
            match if cold.contains(&copy.path) { Ok(()) } else { self.copies().read(&copy, go_on) } {
                Err(error) if error.is(Code::Discarded) => continue,
                Err(error) if error.is(Code::CopyDamaged) => found.faults.push(Fault {
                    file: copy.path.display().to_string(),
                    offset: None,
                    effect: format!("this copy of {} is not used, and `serve` takes a new one", copy.table.qualified()),
                }),
                read => read?,
            }
            found.copies += 1;
            found.bytes += copy.bytes;
        }
        found.outcome = if found.faults.is_empty() { Outcome::Complete } else { Outcome::Failed };
        Ok(Verification { gaps: journal.view().history().gaps.clone(), ..found })
    }
}
