//! The compressed files of `pg_basebackup`, `pg_receivewal` and the usual archive commands.

use std::io::{BufReader, Read, Result};
use std::path::Path;

use fs_err::File;

pub const SUFFIXES: [&str; 4] = ["", ".gz", ".zst", ".lz4"];

pub fn open(path: &Path) -> Result<Box<dyn Read>> {
    let file = BufReader::with_capacity(1 << 18, File::open(path)?);
    Ok(match path.extension().and_then(|extension| extension.to_str()) {
        Some("gz") => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        Some("zst") => Box::new(zstd::Decoder::with_buffer(file)?),
        Some("lz4") => Box::new(lz4_flex::frame::FrameDecoder::new(file)),
        _ => Box::new(file),
    })
}
