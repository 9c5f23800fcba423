//! A row's values as a plan shows them.

use super::documents::Values;
use crate::model::{Image, Value};
use crate::repair::{TableShape, unknown};

const SAMPLE_CHARS: usize = 200;

/// Those in `columns`, or with none all.
pub fn chosen<'a>(image: &'a Image, columns: &'a [usize]) -> impl Iterator<Item = (usize, &'a Value)> {
    image.iter().enumerate().filter(|(at, _)| columns.is_empty() || columns.contains(at))
}

pub fn values(shape: &TableShape, image: &Image, columns: &[usize]) -> Values {
    let named = |(at, value): (usize, _)| {
        (shape.column_plans[at].name.clone(), unknown::readable(value, shape.encoding).into())
    };
    chosen(image, columns).map(named).collect()
}

pub fn shorten<'a>(sets: impl IntoIterator<Item = Option<&'a mut Values>>) {
    for value in sets.into_iter().flatten().flat_map(|values| values.values_mut()) {
        if let serde_json::Value::String(text) = value
            && let Some((cut, _)) = text.char_indices().nth(SAMPLE_CHARS)
        {
            text.replace_range(cut.., "…");
        }
    }
}
