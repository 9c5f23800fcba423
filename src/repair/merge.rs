//! Repeats a later write on the undamaged value of a `--merge` column: a `jsonb` by key, and an array by element.
//!
//! The server prints equal values alike, so parts are compared as text and never parsed: `1.50` stays `1.50`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::value::RawValue;

use crate::model::{ColumnDef, Encoding, Value};

const JSONB: u32 = 3802;
const DEEPEST: usize = 100;

pub fn supports_merge(column: &ColumnDef) -> bool {
    column.form.base == JSONB || column.type_name.ends_with("[]")
}

/// What `wanted` becomes by the change from `before` to `after`. `None` if that touches a part in which `wanted` and
/// `before` differ.
pub fn merge(column: &ColumnDef, encoding: Encoding, [wanted, before, after]: [&Value; 3]) -> Option<Value> {
    if wanted == before {
        return Some(after.clone());
    }
    let [wanted, before, after] = [wanted, before, after].map(|value| encoding.exact(value.as_ref()?));
    let sides = [&*wanted?, &*before?, &*after?];
    let merged = if column.form.base == JSONB { document(sides, 0) } else { array(sides) }?;
    encoding.encode(&merged).map(Some)
}

fn document(sides: [&str; 3], depth: usize) -> Option<String> {
    if depth > DEEPEST {
        return None;
    } else if let [Ok(wanted), Ok(before), Ok(after)] = sides.map(serde_json::from_str::<Vec<&RawValue>>) {
        let texts = [wanted, before, after].map(|list| list.into_iter().map(RawValue::get).collect());
        return Some(format!("[{}]", elements(texts)?.join(", ")));
    }
    let [Ok(wanted), Ok(before), Ok(after)] = sides.map(serde_json::from_str::<BTreeMap<String, &RawValue>>) else {
        return None;
    };
    // The server's order of keys.
    let keys: BTreeSet<(usize, &String)> =
        wanted.keys().chain(before.keys()).chain(after.keys()).map(|key| (key.len(), key)).collect();
    let mut members = Vec::new();
    for (_, key) in keys {
        let value = match [&wanted, &before, &after].map(|side| side.get(key).map(|value| value.get())) {
            [wanted, before, after] if before == after => wanted.map(str::to_owned),
            [wanted, before, after] if wanted == before => after.map(str::to_owned),
            [wanted, before, after] => Some(document([wanted?, before?, after?], depth + 1)?),
        };
        members.extend(value.map(|value| format!("{}: {value}", serde_json::Value::from(key.as_str()))));
    }
    Some(format!("{{{}}}", members.join(", ")))
}

/// The elements of an array of one dimension that starts at 1, as they are printed.
fn split(text: &str) -> Option<Vec<&str>> {
    let inner = text.strip_prefix('{')?.strip_suffix('}').filter(|inner| !inner.starts_with('{'))?;
    let (mut is_quoted, mut is_escaped) = (false, false);
    let pieces = inner.split(|c| {
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        c == ',' && !is_quoted
    });
    Some(pieces.filter(|piece| !piece.is_empty()).collect())
}

fn array([wanted, before, after]: [&str; 3]) -> Option<String> {
    Some(format!("{{{}}}", elements([split(wanted)?, split(before)?, split(after)?])?.join(",")))
}

fn elements<'a>(sides: [Vec<&'a str>; 3]) -> Option<Vec<&'a str>> {
    let mut counts: BTreeMap<&str, [usize; 3]> = BTreeMap::new();
    for (side, elements) in sides.iter().enumerate() {
        elements.iter().for_each(|element| counts.entry(element).or_default()[side] += 1);
    }
    let [wanted, before, after] = &sides;
    let is_written = |element: &str| counts[element][1] != counts[element][2];
    if counts.iter().any(|(element, [wanted, before, _])| is_written(element) && wanted != before) {
        return None;
    } else if let Some(appended) = after.strip_prefix(&before[..]) {
        return Some([wanted, appended].concat());
    }
    // Which of several equal elements was meant cannot be told, and nor can what a new order means for other ones.
    let untouched = |side: &[&'a str]| side.iter().copied().filter(|own| !is_written(own)).collect::<Vec<_>>();
    let is_partly_written =
        |(element, [_, before, after]): (&&str, &[usize; 3])| is_written(element) && before * after > 0;
    if counts.iter().any(is_partly_written) || untouched(before) != untouched(after) {
        return None;
    }
    let mut merged = untouched(wanted);
    let is_landmark = |element: &&&str| counts[**element] == [1; 3];
    let mut previous: Option<usize> = None;
    for (at, element) in after.iter().enumerate() {
        if !is_written(element) {
            previous = merged.iter().position(|own| own == element).filter(|_| is_landmark(&element));
            continue;
        }
        let next = after[at..].iter().find(|own| !is_written(own));
        let replaces = before.get(at).is_some_and(|old| is_written(old)) && wanted.get(at) == before.get(at);
        let place = match (previous, next) {
            _ if replaces && before.len() == after.len() => at.min(merged.len()),
            (_, None) => merged.len(),
            _ if at == 0 => 0,
            (Some(previous), _) => previous + 1,
            (None, next) => merged.iter().position(|own| Some(own) == next.filter(is_landmark))?,
        };
        merged.insert(place, element);
        previous = Some(place);
    }
    Some(merged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_is_merged_by_key() {
        for (sides, merged) in [
            (
                [r#"{"a": 1.50, "bb": 1}"#, r#"{"bb": 1}"#, r#"{"c": 2, "bb": 3}"#],
                Some(r#"{"a": 1.50, "c": 2, "bb": 3}"#),
            ),
            ([r#"{"a": {"x": 1}}"#, r#"{"a": {}}"#, r#"{"a": {"y": null}}"#], Some(r#"{"a": {"x": 1, "y": null}}"#)),
            ([r#"{"a": [1, 2]}"#, r#"{"a": [2]}"#, r#"{"a": [2, 3]}"#], Some(r#"{"a": [1, 2, 3]}"#)),
            ([r#"{"a": 1, "b": 1}"#, r#"{"a": 2, "b": 1}"#, r#"{"a": 2}"#], Some(r#"{"a": 1}"#)),
            ([r#"{"a": 1}"#, r#"{"a": 2}"#, r#"{"a": 3}"#], None),
            ([r#"{"a": {"x": 1}}"#, "{}", r#"{"a": {"y": 1}}"#], None),
            (["1", "2", "3"], None),
        ] {
            assert_eq!(document(sides, 0).as_deref(), merged, "{sides:?}");
        }
    }

    #[test]
    fn an_array_is_merged_by_element() {
        for (sides, merged) in [
            (["{gold,beta}", "{beta}", "{beta,eu}"], Some("{gold,beta,eu}")),
            (["{a,b}", "{}", "{c}"], Some("{a,b,c}")),
            (["{a,b,c}", "{a,b}", "{x,a}"], Some("{x,a,c}")),
            (["{1,2,3}", "{1,9,3}", "{1,9,4}"], Some("{1,2,4}")),
            (["{1,2,3}", "{1,2}", "{1,5}"], Some("{1,5,3}")),
            ([r#"{"a,\"b",c}"#, "{c}", "{c,NULL}"], Some(r#"{"a,\"b",c,NULL}"#)),
            (["{a,b}", "{b}", "{b,a}"], None),
            (["{a}", "{a,x}", "{a}"], None),
            (["{a,b,c}", "{a,b}", "{b,a}"], None),
            (["{0,0,1}", "{0,0,2}", "{0,5,2}"], None),
            (["{{1},{2}}", "{{1}}", "{{1},{3}}"], None),
        ] {
            assert_eq!(array(sides).as_deref(), merged, "{sides:?}");
        }
    }
}
