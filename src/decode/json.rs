//! A cursor over JSON that keeps every value as its bytes.
//!
//! serde_json would pass numbers through a double, and reject the text of a database that is not in UTF-8.

use bytes::{Buf, Bytes};

use super::malformed;
use crate::error::{Error, Result};

pub struct Cursor(pub Bytes);

pub enum Scalar {
    Text(Bytes),
    /// A number, `true`, `false` or `null`, as it was written.
    Bare(Bytes),
}

fn bad() -> Error {
    malformed("a message is not the JSON that wal2json writes")
}

impl Cursor {
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.0.first() == Some(&byte);
        self.0.advance(found.into());
        found
    }

    fn expect(&mut self, byte: u8) -> Result<()> {
        self.eat(byte).then_some(()).ok_or_else(bad)
    }

    fn items(&mut self, [open, close]: [u8; 2], mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.expect(open)?;
        let mut is_first = true;
        while !self.eat(close) {
            if !std::mem::take(&mut is_first) {
                self.expect(b',')?;
            }
            item(self)?;
        }
        Ok(())
    }

    /// `item` must read one value.
    pub fn array(&mut self, item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.items(*b"[]", item)
    }

    /// `field` gets each key, and must read its value.
    pub fn object(&mut self, mut field: impl FnMut(&mut Self, &[u8]) -> Result<()>) -> Result<()> {
        self.items(*b"{}", |cursor| {
            let key = cursor.text()?;
            cursor.expect(b':').and_then(|()| field(cursor, &key))
        })
    }

    pub fn text(&mut self) -> Result<Bytes> {
        self.expect(b'"')?;
        let mut unescaped = Vec::new();
        loop {
            let plain = self.0.iter().position(|byte| matches!(byte, b'"' | b'\\')).ok_or_else(bad)?;
            let run = self.0.split_to(plain);
            let ends = self.0.get_u8() == b'"';
            if ends && unescaped.is_empty() {
                return Ok(run);
            }
            unescaped.extend_from_slice(&run);
            if ends {
                return Ok(unescaped.into());
            }
            unescaped.push(self.escaped()?);
        }
    }

    fn escaped(&mut self) -> Result<u8> {
        Ok(match self.0.try_get_u8()? {
            b'b' => 8,
            b'f' => 12,
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            // The server writes only control characters this way, and its text never holds NUL.
            b'u' => match hex::decode(self.0.try_get_u32()?.to_be_bytes()).as_deref() {
                Ok(&[0, code @ 1..0x80]) => code,
                _ => return Err(bad()),
            },
            own @ (b'"' | b'\\' | b'/') => own,
            _ => return Err(bad()),
        })
    }

    pub fn scalar(&mut self) -> Result<Scalar> {
        match self.0.iter().position(|byte| !byte.is_ascii_alphanumeric() && !b"+-.".contains(byte)) {
            Some(0) => self.text().map(Scalar::Text),
            Some(length) => Ok(Scalar::Bare(self.0.split_to(length))),
            None => Err(bad()),
        }
    }

    pub fn parsed<T: std::str::FromStr>(&mut self) -> Result<T> {
        let (Scalar::Text(text) | Scalar::Bare(text)) = self.scalar()?;
        str::from_utf8(&text).ok().and_then(|text| text.parse().ok()).ok_or_else(bad)
    }
}
