//! What the fuzzer in `fuzz/` drives: each parser of ours, from any bytes.

use bytes::Bytes;

use crate::decode::{pgoutput, wal2json};
use crate::model::Encoding;
use crate::postgres::Settings;

/// Parts of one input, such as the messages of a stream, are split at this byte.
const SEPARATOR: u8 = 0xfe;

/// Returns how many parts were read without an error.
pub fn run(parser: &str, data: &[u8]) -> usize {
    let parts = data.split(|byte| *byte == SEPARATOR).map(Bytes::copy_from_slice);
    match parser {
        "pgoutput" => {
            let mut decoder = pgoutput::Decoder::default();
            parts.filter(|part| decoder.decode(part.clone()).is_ok()).count()
        }
        "wal2json" => {
            let mut decoder =
                wal2json::Decoder::new(Encoding::named("LATIN1").unwrap_or_default(), Encoding::default());
            let read = |part: &Bytes| {
                decoder.notice(&String::from_utf8_lossy(part));
                let decoded = part.starts_with(b"{").then(|| decoder.decode(part.clone()));
                decoded.is_none_or(|decoded| match decoded {
                    Ok(Some(wal2json::Said::Row(mut row))) => row.restore_specials(|name| name == "n").is_empty(),
                    decoded => decoded.is_ok(),
                })
            };
            parts.filter(read).count()
        }
        "segment" => crate::journal::read_blocks(parts),
        "connection" => {
            parts.filter(|part| Settings::resolve_with(&String::from_utf8_lossy(part), &|_| None).is_ok()).count()
        }
        _ => panic!("there is no parser {parser}"),
    }
}

#[test]
fn every_seed_is_read_whole() {
    for (parser, parts) in [("pgoutput", 5), ("wal2json", 6), ("segment", 3), ("connection", 3)] {
        let seed = std::fs::read(format!("{}/fuzz/seeds/{parser}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        assert_eq!(run(parser, &seed), parts, "{parser}");
    }
}
