//! The bytes of one value.

use std::{borrow::Borrow, cmp::Ordering, fmt, hash, ops::Deref, ops::Range};

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::spool::{self, Spooled};

/// Room for a UUID.
const INLINE: usize = 39;
/// A longer one is never copied whole on its way from the slot to a repair. It goes in pieces of this size.
const LARGE: usize = 1 << 20;

/// Most values are short, and a repair copies each many times. Those are held in place, so that a copy neither
/// allocates nor counts references.
#[derive(Clone)]
pub struct Text(Kept);

#[derive(Clone)]
enum Kept {
    Short(Inline),
    /// Never short enough for the other.
    Long(Bytes),
    /// Large, and on disk until someone needs it in one piece.
    Spooled(std::sync::Arc<Spooled>),
}

/// The text, then zeros, and last its length. Aligned, as a copy that straddles the words of the last one stalls.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct Inline([u8; INLINE + 1]);

impl PartialEq for Inline {
    /// The derived one calls `memcmp`.
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let words = self.0.as_chunks().0.iter().zip(other.0.as_chunks().0);
        words.fold(0, |differing, (own, other)| differing | u64::from_ne_bytes(*own) ^ u64::from_ne_bytes(*other)) == 0
    }
}

impl Text {
    /// No value starts with NUL.
    pub const UNKNOWN: Self = Self::short(b"\0?");

    /// Panics unless the text is short.
    #[inline]
    pub const fn short(text: &[u8]) -> Self {
        let mut bytes = [0; INLINE + 1];
        bytes.split_at_mut(INLINE).0.split_at_mut(text.len()).0.copy_from_slice(text);
        bytes[INLINE] = text.len() as u8;
        Self(Kept::Short(Inline(bytes)))
    }

    #[inline]
    pub fn copied(text: &[u8]) -> Self {
        if text.len() <= INLINE { Self::short(text) } else { Self(Kept::Long(Bytes::copy_from_slice(text))) }
    }

    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Kept::Spooled(spooled) => spooled.length,
            _ => self.deref().len(),
        }
    }

    #[inline]
    pub fn is_large(&self) -> bool {
        !matches!(self.0, Kept::Short(_)) && self.len() > LARGE
    }

    /// Only a stand-in does.
    #[inline]
    pub fn starts_with_nul(&self) -> bool {
        match &self.0 {
            Kept::Spooled(spooled) => spooled.read(0..1).is_ok_and(|first| first[0] == 0),
            _ => self.first() == Some(&0),
        }
    }

    pub fn pieces(&self) -> impl Iterator<Item = std::io::Result<Bytes>> + Send + use<> {
        let text = self.clone();
        (0..self.len()).step_by(LARGE).map(move |start| {
            let range = start..text.len().min(start + LARGE);
            match &text.0 {
                Kept::Short(_) => Ok(Bytes::copy_from_slice(&text)),
                Kept::Long(bytes) => Ok(bytes.slice(range)),
                Kept::Spooled(spooled) => spooled.read(range),
            }
        })
    }

    fn content_hash(&self) -> u128 {
        match &self.0 {
            Kept::Spooled(spooled) => spooled.hash,
            _ => xxhash_rust::xxh3::xxh3_128(self),
        }
    }

    /// A long one shares its memory with `whole`.
    #[inline]
    pub fn within(whole: &Bytes, part: Range<usize>) -> Self {
        if part.len() <= INLINE { Self::short(&whole[part]) } else { Self(Kept::Long(whole.slice(part))) }
    }
}

impl Deref for Text {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Kept::Short(Inline(bytes)) => &bytes[..usize::from(bytes[INLINE])],
            Kept::Long(bytes) => bytes,
            Kept::Spooled(spooled) => spooled.whole(),
        }
    }
}

impl Borrow<[u8]> for Text {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl PartialEq for Text {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Kept::Short(own), Kept::Short(other)) => own == other,
            (Kept::Spooled(_), _) | (_, Kept::Spooled(_)) => {
                self.len() == other.len() && self.content_hash() == other.content_hash()
            }
            (Kept::Long(own), Kept::Long(other)) if std::ptr::eq(&**own, &**other) => true,
            _ => **self == **other,
        }
    }
}

impl Eq for Text {}

impl Ord for Text {
    fn cmp(&self, other: &Self) -> Ordering {
        (**self).cmp(other)
    }
}

impl PartialOrd for Text {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl hash::Hash for Text {
    fn hash<H: hash::Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "\"{}\"", self.escape_ascii())
    }
}

impl From<Bytes> for Text {
    fn from(text: Bytes) -> Self {
        if text.len() <= INLINE { Self::short(&text) } else { Self(Kept::Long(text)) }
    }
}

impl From<Vec<u8>> for Text {
    fn from(text: Vec<u8>) -> Self {
        Bytes::from(text).into()
    }
}

#[cfg(test)]
impl From<String> for Text {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

/// Elsewhere text becomes a value through an [`super::Encoding`].
#[cfg(test)]
impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Self::copied(text.as_bytes())
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let reference = if self.is_large() { spool::reference(|| self.content_hash(), self.pieces()) } else { None };
        serializer.serialize_bytes(reference.as_deref().unwrap_or_else(|| self))
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(Reader)
    }
}

struct Reader;

impl<'de> de::Visitor<'de> for Reader {
    type Value = Text;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("bytes")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Text, E> {
        Ok(spool::referred_to(bytes).map_or_else(|| Text::copied(bytes), |spooled| Text(Kept::Spooled(spooled.into()))))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, bytes: A) -> Result<Text, A::Error> {
        Vec::<u8>::deserialize(de::value::SeqAccessDeserializer::new(bytes)).map(Text::from)
    }
}

#[test]
fn a_text_is_its_bytes_on_either_side_of_the_limit() {
    for length in [0, 1, INLINE, INLINE + 1] {
        let bytes = Bytes::from(vec![0; length]);
        let longer = Text::copied(&vec![0; length + 1]);
        let text = Text::within(&bytes, 0..length);
        assert!(*text == *bytes && text != longer && text == bytes.clone().into());
        assert_eq!(postcard::to_stdvec(&text).unwrap(), postcard::to_stdvec(&bytes).unwrap());
        assert_eq!(serde_json::from_str::<Text>(&serde_json::to_string(&bytes).unwrap()).unwrap(), text);
    }
}

#[test]
fn a_large_text_goes_through_a_spool_by_reference() {
    let large = Text::from((0..3 * LARGE).map(|n| n as u8 | 1).collect::<Vec<u8>>());
    let mut spool = spool::Spool::new(std::env::temp_dir());
    let record = spool.in_use(|| postcard::to_stdvec(&[&large, &large]).unwrap()).unwrap();
    let [first, second]: [Text; 2] = spool.in_use(|| postcard::from_bytes(&record).unwrap()).unwrap();
    assert!(record.len() < 30 && first == large && first == second && first != large[1..].to_vec().into());
    assert_eq!(first.pieces().map(Result::unwrap).collect::<Vec<_>>().concat(), *large);
    assert_eq!(*second, *large);
}
