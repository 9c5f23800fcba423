//! The lasting record of who took data out or asked for a change: a line of JSON each, only ever appended.

use std::io::Write;
use std::sync::Mutex;

use fs_err::OpenOptions;
use fs_err::os::unix::fs::{FileExt, OpenOptionsExt};
use serde_json::json;

use super::DataDir;
use crate::error::Result;

/// Returns once the line is on disk, so call it before the deed.
pub fn audit(dir: &DataDir, who: &str, from: &str, request: &str) -> Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().expect("a writer panicked");
    let mut file =
        OpenOptions::new().create(true).read(true).append(true).mode(0o600).open(dir.path().join("audit.jsonl"))?;
    // A crash or a full disk may have cut the last line short.
    let mut last = [b'\n'];
    file.metadata()?.len().checked_sub(1).map(|end| file.read_exact_at(&mut last, end)).transpose()?;
    let line = json!({ "time": chrono::Utc::now(), "who": who, "from": from, "request": request });
    file.write_all(format!("{}{line}\n", if last == [b'\n'] { "" } else { "\n" }).as_bytes())?;
    Ok(file.sync_data()?)
}
