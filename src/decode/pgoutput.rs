//! pgoutput's protocol version 1, with text values and without streaming.
//!
//! Streaming stays off because a streamed message cannot be tied to its aborted subtransaction.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use chrono::DateTime;
use rustc_hash::FxHashMap;

use super::{Decoded, malformed};
use crate::error::Result;
use crate::model::time::POSTGRES_EPOCH;
use crate::model::{Encoding, Image, Layout, LayoutColumn, Lsn, Oid, RowChange};

pub const OPTIONS: &str = "proto_version '1', messages 'true'";

pub struct Decoder {
    layouts: FxHashMap<Oid, Arc<Layout>>,
    /// That of the connection.
    encoding: Encoding,
    /// Otherwise they come in binary, which is of no use.
    has_values: bool,
}

impl Default for Decoder {
    fn default() -> Self {
        Self::new(Encoding::default(), true)
    }
}

impl Decoder {
    pub fn new(encoding: Encoding, has_values: bool) -> Self {
        Self { layouts: FxHashMap::default(), encoding, has_values }
    }

    /// For a message of which only the start is at hand. `None` if it is no row.
    pub fn decode_start(mut input: Bytes) -> Result<Option<Decoded>> {
        Ok(if b"IUD".contains(&input.try_get_u8()?) { Some(Decoded::Lost(input.try_get_u32()?)) } else { None })
    }

    /// `None` for messages that only prepare later ones.
    pub fn decode(&mut self, mut input: Bytes) -> Result<Option<Decoded>> {
        let input = &mut input;
        Ok(Some(match input.try_get_u8()? {
            b'B' => {
                let lsn = Lsn(input.try_get_u64()?);
                let time = DateTime::from_timestamp_micros(input.try_get_i64()?.saturating_add(POSTGRES_EPOCH));
                Decoded::Begin { lsn, time: time.unwrap_or_default(), xid: input.try_get_u32()? }
            }
            b'C' => {
                take(input, 9)?;
                Decoded::Commit { end: Lsn(input.try_get_u64()?) }
            }
            b'O' => {
                take(input, 8)?;
                Decoded::Origin(string(input, self.encoding)?)
            }
            b'R' => {
                let layout = layout(input, self.encoding)?;
                self.layouts.insert(layout.table, Arc::new(layout));
                return Ok(None);
            }
            b'Y' => return Ok(None),
            b'I' | b'U' | b'D' if !self.has_values => Decoded::Lost(input.try_get_u32()?),
            op @ (b'I' | b'U' | b'D') => Decoded::Row(self.row(op, input)?),
            b'T' => {
                let count = input.try_get_u32()?;
                take(input, 1)?;
                Decoded::Truncate((0..count).map(|_| input.try_get_u32()).collect::<Result<_, _>>()?)
            }
            b'M' => {
                if take(input, 9)?[0] & 1 == 0 {
                    return Ok(None);
                }
                let prefix = string(input, self.encoding)?;
                let length = input.try_get_u32()?;
                Decoded::Message { prefix, content: take(input, length as usize)? }
            }
            _ => return Err(malformed("a message is of an unknown kind")),
        }))
    }

    fn row(&self, op: u8, input: &mut Bytes) -> Result<RowChange> {
        let layout = self.layouts.get(&input.try_get_u32()?).ok_or_else(|| malformed("a row has no table"))?;
        let width = layout.columns.len();
        let mut whole = op == b'I';
        let mut before = None;
        if op != b'I' {
            before = Some(match input.first() {
                Some(b'O' | b'K') => {
                    whole = input.get_u8() == b'O';
                    image(input, width, None, &mut whole)?
                }
                _ => vec![None; width],
            });
        }
        let mut after = None;
        if op != b'D' {
            take(input, 1)?;
            after = Some(image(input, width, before.as_ref(), &mut whole)?);
        }
        let layout =
            if whole || !layout.full { layout.clone() } else { Arc::new(Layout { full: false, ..(**layout).clone() }) };
        Ok(RowChange { layout, before, after })
    }
}

fn take(input: &mut Bytes, length: usize) -> Result<Bytes> {
    if input.len() < length { Err(malformed("a message is cut short")) } else { Ok(input.split_to(length)) }
}

fn string(input: &mut Bytes, encoding: Encoding) -> Result<String> {
    let length = input.iter().position(|byte| *byte == 0).ok_or_else(|| malformed("a name has no end"))?;
    Ok(encoding.show(&input.split_to(length + 1)[..length]).into_owned())
}

fn layout(input: &mut Bytes, encoding: Encoding) -> Result<Layout> {
    let table = input.try_get_u32()?;
    let schema = string(input, encoding)?;
    let name = string(input, encoding)?;
    let full = input.try_get_u8()? == b'f';
    let columns = (0..input.try_get_u16()?).map(|_| {
        take(input, 1)?;
        let column = LayoutColumn { name: string(input, encoding)?, type_id: input.try_get_u32()? };
        take(input, 4).map(|_| column)
    });
    Ok(Layout { table, schema, name, full, doubtful: Vec::new(), columns: columns.collect::<Result<_>>()? })
}

/// Clears `whole` if a value is missing from the message and `before` cannot supply it.
fn image(input: &mut Bytes, width: usize, before: Option<&Image>, whole: &mut bool) -> Result<Image> {
    if usize::from(input.try_get_u16()?) != width {
        return Err(malformed("a row does not have its table's columns"));
    }
    let mut image = Vec::with_capacity(width);
    for column in 0..width {
        image.push(match input.try_get_u8()? {
            b'n' => None,
            b't' => {
                let length = input.try_get_u32()?;
                Some(take(input, length as usize)?.into())
            }
            // An unchanged TOAST value.
            b'u' => {
                let old = before.and_then(|before| before[column].clone());
                *whole &= old.is_some();
                old
            }
            _ => return Err(malformed("a value is of an unknown kind")),
        });
    }
    Ok(image)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TABLE: &[u8] = b"R\0\0\0\x07s\0t\0f\0\x01\x01v\0\0\0\0\x19\xff\xff\xff\xff";

    fn decode(message: &[u8]) -> Result<Option<Decoded>> {
        let mut decoder = Decoder::default();
        decoder.decode(Bytes::from_static(TABLE)).unwrap();
        decoder.decode(Bytes::copy_from_slice(message))
    }

    #[test]
    fn an_unchanged_toast_value_comes_from_the_old_row() {
        let Ok(Some(Decoded::Row(row))) = decode(b"U\0\0\0\x07O\0\x01t\0\0\0\x03bigN\0\x01u") else { panic!() };
        assert_eq!(row.after, Some(vec![Some("big".into())]));
        assert!(row.layout.full);
    }

    #[test]
    fn an_update_without_its_old_row_is_marked_incomplete() {
        let Ok(Some(Decoded::Row(row))) = decode(b"U\0\0\0\x07N\0\x01u") else { panic!() };
        assert!(!row.layout.full);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn rubbish_is_an_error_or_has_its_tables_width(
            tag in prop::sample::select(&b"BCORIUDTM"[..]),
            rest in prop::collection::vec(prop_oneof![prop::sample::select(&b"\0\0\0\x01\xffNOKntu"[..]), any::<u8>()], 0..40),
        ) {
            if let Ok(Some(Decoded::Row(row))) = decode(&[&[tag, 0, 0, 0, 7][..], &rest].concat()) {
                prop_assert!(row.before.iter().chain(&row.after).all(|image| image.len() == 1));
            }
        }

        #[test]
        fn a_row_cut_short_is_an_error(value in prop::collection::vec(any::<u8>(), 0..40), cut in any::<prop::sample::Index>()) {
            let message = [b"I\0\0\0\x07N\0\x01t", &(value.len() as u32).to_be_bytes()[..], &value].concat();
            let Ok(Some(Decoded::Row(row))) = decode(&message) else { panic!() };
            prop_assert_eq!(row.after, Some(vec![Some(value.into())]));
            prop_assert!(decode(&message[..cut.index(message.len())]).is_err());
        }
    }
}
