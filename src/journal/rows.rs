//! The encoding of a row change inside a block.

use std::sync::Arc;

use bytes::{Buf, Bytes};

use crate::model::{Image, Layout, Oid, Rope, RowChange, Text};

const NULL: u64 = 0;
const SAME_AS_BEFORE: u64 = 1;
const TEXT: u64 = 2;

fn put_number(out: &mut Vec<u8>, mut n: u64) {
    while n >= 0x80 {
        out.push(n as u8 | 0x80);
        n >>= 7;
    }
    out.push(n as u8);
}

fn get_number(input: &mut impl Buf) -> Option<u64> {
    let mut n = 0;
    for shift in (0..64).step_by(7) {
        let byte = input.try_get_u8().ok()?;
        n |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(n);
        }
    }
    None
}

/// `layout` is the position of the row's layout in its segment's list.
pub fn encode(row: &RowChange, layout: usize, out: &mut Rope) {
    put_number(
        &mut out.bytes,
        (layout as u64) << 2 | u64::from(row.before.is_some()) << 1 | u64::from(row.after.is_some()),
    );
    for (image, earlier) in [(&row.before, &None), (&row.after, &row.before)] {
        for (column, value) in image.iter().flatten().enumerate() {
            match value {
                None => put_number(&mut out.bytes, NULL),
                Some(_) if earlier.as_ref().is_some_and(|before| before[column] == *value) => {
                    put_number(&mut out.bytes, SAME_AS_BEFORE);
                }
                Some(text) => {
                    put_number(&mut out.bytes, TEXT + text.len() as u64);
                    out.push(text);
                }
            }
        }
    }
}

pub fn decode(input: &mut Bytes, layouts: &[Arc<Layout>]) -> Option<RowChange> {
    let header = get_number(input)?;
    let layout = layouts.get((header >> 2) as usize)?.clone();
    let width = layout.columns.len();
    let before = if header & 2 == 0 { None } else { Some(image(input, width, None)?) };
    let after = if header & 1 == 0 { None } else { Some(image(input, width, before.as_ref())?) };
    Some(RowChange { layout, before, after })
}

/// Passes over the next change unless its table is `wanted`, and says whether it has.
pub fn skip(input: &mut Bytes, layouts: &[Arc<Layout>], wanted: impl Fn(Oid) -> bool) -> Option<bool> {
    let mut rest = &input[..];
    let header = get_number(&mut rest)?;
    let layout = layouts.get((header >> 2) as usize)?;
    if wanted(layout.table) {
        return Some(false);
    }
    for _ in 0..layout.columns.len() * (header & 3).count_ones() as usize {
        let length = get_number(&mut rest)?.saturating_sub(TEXT);
        rest = rest.get(length as usize..)?;
    }
    input.advance(input.len() - rest.len());
    Some(true)
}

fn image(input: &mut Bytes, width: usize, before: Option<&Image>) -> Option<Image> {
    let mut image = Vec::with_capacity(width);
    for column in 0..width {
        image.push(match get_number(input)? {
            NULL => None,
            SAME_AS_BEFORE => before?[column].clone(),
            n if n - TEXT <= input.len() as u64 => {
                let text = Text::within(input, 0..(n - TEXT) as usize);
                input.advance(text.len());
                Some(text)
            }
            _ => return None,
        });
    }
    Some(image)
}
