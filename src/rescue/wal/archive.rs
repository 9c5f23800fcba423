//! Fetches WAL files from the operator's archive into a directory of ours, which is all that a scratch server sees of it.
//!
//! The operator's command runs here, in our environment. What the live server has not archived yet is read from that.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use fs_err::{self as fs, File};
use tokio_util::sync::CancellationToken;

use super::timelines::Timelines;
use crate::error::{Code, Error, Result};
use crate::model::keywords::shell_word;
use crate::postgres::{Session, dump};
use crate::rescue::compressed;
use crate::rescue::workspace::Workspace;

const PIECE: i64 = 4 << 20;
/// As for the server, a status above 125 says that the command itself is at fault.
const RUNNER: &str =
    r#"said=$(/bin/sh -c "$0" 2>&1) && exit; [ $? -gt 125 ] && said="(broken) $said"; printf %s "$said" >&2; exit 1"#;

#[derive(Clone)]
pub enum Supply {
    Folder(PathBuf),
    /// As `restore_command`.
    Command(String),
}

pub struct Archive<'a> {
    workspace: &'a Workspace,
    supply: Supply,
    /// Where the backup has the WAL of its own time.
    own: PathBuf,
    live: &'a Session,
    /// The last file that the live server says it has archived.
    last_archived: String,
    pub dir: PathBuf,
    pub timelines: Timelines,
    pub system: u64,
    pub version: u32,
    pub segment_bytes: u64,
    /// What the command said when it last failed.
    complaint: std::cell::RefCell<String>,
    pub cancel: CancellationToken,
}

pub fn missing(name: &str, detail: String) -> Error {
    Error::failed(Code::WalMissing, format!("the WAL file {name} is missing or damaged"))
        .detail(detail)
        .hint("put it back into the archive, or use a backup that was taken after it and before the damage")
}

fn is_segment(name: &str) -> bool {
    name.get(..24).is_some_and(|name| name.bytes().all(|byte| byte.is_ascii_hexdigit())) && !name.ends_with(".backup")
}

impl<'a> Archive<'a> {
    pub fn new(
        workspace: &'a Workspace,
        (supply, own): (Supply, PathBuf),
        live: &'a Session,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let facts = "select system_identifier, pg_size_bytes(current_setting('wal_segment_size')), coalesce(last_archived_wal, ''),
                            current_setting('server_version_num')::int / 10000
                     from pg_control_system(), pg_stat_archiver";
        let facts = live.row(facts, &[])?;
        Ok(Self {
            workspace,
            supply,
            own,
            live,
            last_archived: facts.get(2),
            dir: workspace.for_servers("wal")?,
            timelines: Timelines::only(1),
            system: facts.get::<_, i64>(0) as u64,
            segment_bytes: facts.get::<_, i64>(1) as u64,
            version: facts.get::<_, i32>(3) as u32,
            complaint: Default::default(),
            cancel: cancel.clone(),
        })
    }

    /// Whether a file that was not found should be in the archive by now.
    pub fn should_have(&self, name: &str) -> bool {
        let is_later = |other: &str| is_segment(other) && other[..24] > *name;
        let has_later = |dir: &Path| {
            let mut entries = fs::read_dir(dir).into_iter().flatten().flatten();
            entries
                .any(|entry| entry.file_name().to_str().is_some_and(|other| is_later(other) && other[..8] == name[..8]))
        };
        is_later(&self.last_archived)
            || self.last_archived == name
            || matches!(&self.supply, Supply::Folder(dir) if has_later(dir))
    }

    pub fn explain_absence(&self) -> String {
        match &self.supply {
            Supply::Folder(dir) => format!("it is not in {}", dir.display()),
            Supply::Command(_) => format!("the command that fetches it failed: {}", self.complaint.borrow()),
        }
    }

    /// Its place in our directory. `None` if nobody has it.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.dir.join(name);
        if self.cancel.is_cancelled() {
            return Err(Error::cancelled());
        } else if path.exists() {
            return Ok(Some(path));
        }
        self.workspace.require_room(4 * self.segment_bytes, "the WAL since the backup")?;
        let is_found = self.fetch_archived(name, &path)?
            || (!is_segment(name) || !self.should_have(name)) && self.fetch_live(name, &path)?
            || self.fetch_partial(name, &path)?
            || self.take(&self.own.join(name), &path)?;
        if is_found {
            self.workspace.hand_over(&path)?;
        }
        Ok(is_found.then_some(path))
    }

    fn fetch_archived(&self, name: &str, path: &Path) -> Result<bool> {
        let command = match &self.supply {
            Supply::Folder(dir) => {
                let mut files = compressed::SUFFIXES.iter().map(|suffix| dir.join(format!("{name}{suffix}")));
                return files.find(|file| file.exists()).map_or(Ok(false), |file| self.take(&file, path));
            }
            Supply::Command(command) => command,
        };
        // Its place needs no quotes, whether or not the command has some.
        let fetching = tempfile::Builder::new().prefix("walback-wal-").tempdir()?;
        let near = self.dir.join("fetching");
        let is_plain = shell_word(&near.to_string_lossy()) == near.to_string_lossy();
        let fetched = if is_plain { near } else { fetching.path().join(name) };
        let place = fetched.to_string_lossy();
        let filled = command.split("%%").map(|part| part.replace("%f", name).replace("%p", &place).replace("%r", name));
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", RUNNER]).arg(filled.collect::<Vec<_>>().join("%")).stdin(Stdio::null()).stdout(Stdio::null());
        let is_found =
            match dump::run(shell, || if self.cancel.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }) {
                Err(error) if error.is(Code::ToolFailed) => {
                    if let Some(said) = error.problem.detail.strip_prefix("(broken)") {
                        return Err(Error::usage(Code::BadEvidence, "the command that fetches WAL cannot be run")
                            .detail(said.trim()));
                    }
                    self.complaint.replace(error.problem.detail);
                    false
                }
                ran => ran.map(|()| fetched.exists())?,
            };
        if is_found {
            // A copy, since the command may have made a link to the archive's own file.
            fs::copy(&fetched, path)?;
        }
        _ = fs::remove_file(&fetched);
        Ok(is_found)
    }

    /// The file that `pg_receivewal` is still writing.
    fn fetch_partial(&self, name: &str, path: &Path) -> Result<bool> {
        let Supply::Folder(dir) = &self.supply else { return Ok(false) };
        self.take(&dir.join(format!("{name}.partial")), path)
    }

    fn take(&self, file: &Path, path: &Path) -> Result<bool> {
        if !file.exists() {
            return Ok(false);
        }
        let is_compressed = compressed::SUFFIXES[1..].iter().any(|suffix| file.to_string_lossy().ends_with(suffix));
        let taken = match (is_compressed, &self.workspace.account) {
            (true, _) => compressed::open(file).and_then(|mut from| std::io::copy(&mut from, &mut File::create(path)?)),
            (false, Some(_)) => fs::copy(file, path),
            (false, None) => fs::os::unix::fs::symlink(fs::canonicalize(file)?, path).map(|()| 0),
        };
        taken.map(|_| true).map_err(|why| missing(&file.display().to_string(), why.to_string()))
    }

    /// It needs a superuser, or the right to `pg_read_binary_file`.
    fn fetch_live(&self, name: &str, path: &Path) -> Result<bool> {
        let may = "select has_function_privilege('pg_read_binary_file(text, int8, int8, bool)', 'execute')";
        if !self.live.value::<bool>(may, &[])? {
            return Ok(false);
        }
        let mut file = File::create(path)?;
        for offset in (0..self.segment_bytes as i64).step_by(PIECE as usize) {
            let read = "select pg_read_binary_file('pg_wal/' || $1::text, $2, $3, true)";
            match self.live.value::<Option<Vec<u8>>>(read, &[&name, &offset, &PIECE])? {
                Some(piece) => file.write_all(&piece)?,
                None => return Ok(fs::remove_file(path).map(|()| false)?),
            }
        }
        Ok(true)
    }

    /// Frees the room of a file, which can be fetched again.
    pub fn forget(&self, name: &str) {
        _ = fs::remove_file(self.dir.join(name));
    }

    pub fn forget_all(&self) -> Result<()> {
        Ok(fs::read_dir(&self.dir)?.try_for_each(|entry| fs::remove_file(entry?.path()))?)
    }
}
