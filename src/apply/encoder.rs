//! Writes repairs as the lines of a stage.

use std::sync::Arc;

use crate::model::copy_text::encode_value;
use crate::model::{Image, Op, Rope};
use crate::repair::{RowRepair, TableShape, record, unknown};
use crate::spill::RowId;

/// Apart from its table, so that it can work on another thread.
pub struct Encoder {
    pub(super) shape: Arc<TableShape>,
    /// The columns whose current values are staged, those whose wanted ones are, and those that share one more.
    pub(super) known: Vec<usize>,
    pub(super) unpacked: Vec<usize>,
    pub(super) packed: Vec<usize>,
    /// The rows are about to be compared with the live ones for the first time.
    pub(super) is_first: bool,
}

impl Encoder {
    /// One line of COPY's text format.
    pub fn encode(&self, id: RowId, op: Op, row_repair: &RowRepair, line: &mut Rope) {
        let out = &mut line.bytes;
        out.extend(itoa::Buffer::new().format(id).as_bytes());
        out.extend([b'\t', op.name().as_bytes()[0], b'\t']);
        let is_given =
            |column: usize| row_repair.wanted.as_ref().is_none_or(|wanted| !unknown::is_stand_in(&wanted[column]));
        out.extend(
            (0..self.shape.columns.len())
                .map(|column| if row_repair.changes(column) && is_given(column) { b'1' } else { b'0' }),
        );
        let mut digest = *b"\t\\\\x................................";
        out.extend(row_repair.current.as_ref().map_or(&b"\t\\N"[..], |current| {
            hex::encode_to_slice(self.shape.digest(current).to_be_bytes(), &mut digest[4..]).expect("it has room");
            &digest
        }));
        out.push(b'\t');
        let mut xid = itoa::Buffer::new();
        out.extend(row_repair.writer.map_or("\\N", |writer| xid.format(writer.0 as u32)).as_bytes());
        out.extend(if self.is_first { b"\tt" } else { b"\tf" });
        let current = self.known.iter().map(|column| (*column, &row_repair.current));
        for (column, image) in current.chain(self.unpacked.iter().map(|column| (*column, &row_repair.wanted))) {
            encode_value(image.as_ref().map_or(&None, |image| unknown::or_null(&image[column])), line);
        }
        if !self.packed.is_empty() {
            let fields =
                |image: &Image| record(self.packed.iter().map(|column| unknown::or_null(&image[*column]))).into();
            encode_value(&row_repair.wanted.as_ref().map(fields), line);
        }
        line.bytes.push(b'\n');
    }
}
