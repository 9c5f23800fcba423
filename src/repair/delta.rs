//! Exact arithmetic for `--delta` columns.

use bigdecimal::BigDecimal;

use crate::model::{Oid, Value};

/// smallint, integer, bigint, numeric and money. Floating point cannot give a difference back exactly.
pub fn supports_delta(base_type: Oid) -> bool {
    [21, 23, 20, 1700, 790].contains(&base_type)
}

/// `None` for NULL, NaN and infinities.
fn number(value: &Value) -> Option<BigDecimal> {
    std::str::from_utf8(value.as_ref()?).ok()?.replace(['$', ','], "").parse().ok()
}

pub fn same_number(a: &Value, b: &Value) -> bool {
    a == b || number(a).is_some_and(|a| Some(a) == number(b))
}

/// Whether two texts, perhaps of two types, say the same: `1.50` and `1.5`, or one document with other spaces.
pub fn are_alike(a: &Value, b: &Value) -> bool {
    let Some((first, second)) = a.as_deref().zip(b.as_deref()) else { return a == b };
    let json =
        |text| serde_json::from_slice::<serde_json::Value>(text).ok().filter(|own| own.is_object() || own.is_array());
    let is_in_utc = second.strip_prefix(first).is_some_and(|rest| rest == b"+00");
    a == b || same_number(a, b) || is_in_utc || json(first).is_some_and(|own| Some(own) == json(second))
}

/// Whether an integer column can hold the value. The server judges the other types.
pub fn fits(value: &Value, type_id: Oid) -> bool {
    let text = crate::model::ascii(value).unwrap_or_default();
    match type_id {
        21 => text.parse::<i16>().is_ok(),
        23 => text.parse::<i32>().is_ok(),
        20 => text.parse::<i64>().is_ok(),
        _ => true,
    }
}

/// `value + (after - before)`.
pub fn shift(value: &Value, before: &Value, after: &Value) -> Option<Value> {
    if value == before && number(value).is_some() {
        return Some(after.clone());
    }
    let value = number(value)?;
    let before = number(before)?;
    let after = number(after)?;
    let sum = &value + &after - &before;
    // A sum has the scale of its widest term. The later term's shows only if it widened the column's value.
    let widened = Some(after.fractional_digit_count()).filter(|scale| *scale > before.fractional_digit_count());
    let scale = value.fractional_digit_count().max(sum.normalized().fractional_digit_count()).max(widened.unwrap_or(0));
    Some(Some(sum.with_scale(scale).to_plain_string().into_bytes().into()))
}

/// Whether `new` is the number `old` with fewer digits after the point.
pub fn is_rounded(old: &Value, new: &Value) -> bool {
    number(old).zip(number(new)).is_some_and(|(old, new)| {
        let step = BigDecimal::new(1.into(), new.fractional_digit_count());
        (old - new).abs() < step
    })
}

#[cfg(test)]
mod tests {

    fn shift(values: [&'static str; 3]) -> Option<String> {
        let [value, before, after] = values.map(|text| Some(text.into()));
        super::shift(&value, &before, &after).and_then(|sum| crate::model::ascii(&sum).map(str::to_owned))
    }

    #[test]
    fn is_exact_and_keeps_the_scale_that_the_later_write_would_have_given() {
        assert_eq!(
            shift(["90071992547409.93", "90071992548409.94", "90071992548410.99"]).unwrap(),
            "90071992547410.98"
        );
        assert_eq!(shift(["100", "100.55", "101.55"]).unwrap(), "101");
        assert_eq!(shift(["100", "177", "178.50"]).unwrap(), "101.50");
        assert_eq!(shift(["5.00", "82.00", "77.00"]).unwrap(), "0.00");
        assert_eq!(shift(["-$1,000.25", "$0.00", "$2.00"]).unwrap(), "-998.25");
        assert_eq!(shift(["1", "NaN", "2"]), None);
    }
}
