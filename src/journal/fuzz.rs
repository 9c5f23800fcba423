//! The fuzzer's way into segments, past the checksums that would stop all of its guesses.

use bytes::Bytes;

use super::frame::{self, Kind};
use super::{rows, segment};

/// A part's first byte is its kind of block; any other lies in the file as it is. Counts the segment's spans, the
/// rows that can be decoded, and the segment itself.
pub fn read_blocks(parts: impl Iterator<Item = Bytes>) -> usize {
    let mut file = segment::MAGIC.to_vec();
    let mut all_rows = Vec::new();
    for part in parts {
        let Some(kind) = part.first().copied().and_then(Kind::of) else {
            file.extend(part);
            continue;
        };
        let offset = file.len() as u64;
        frame::encode(kind, &part[1..], &mut file).expect("anything can be compressed");
        match kind {
            Kind::Rows => all_rows.push(part.slice(1..)),
            Kind::Summary => file.extend(offset.to_le_bytes()),
            Kind::Start | Kind::Commits | Kind::Keys => {}
        }
    }
    let dir = tempfile::tempdir().expect("there is a temporary directory");
    std::fs::write(segment::path(dir.path(), 1), file).expect("it can be written");
    let file = fs_err::File::open(segment::path(dir.path(), 1)).expect("it was written");
    let Ok(Some((summary, _))) = segment::load(&file, 1) else { return 0 };
    let decoded = |mut block: Bytes| std::iter::from_fn(|| rows::decode(&mut block, &summary.layouts)).count();
    1 + summary.spans.len() + all_rows.into_iter().map(decoded).sum::<usize>()
}
