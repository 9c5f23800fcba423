//! The directory that holds all of a rescue's files, and that goes with the process however that ends.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use indicatif::HumanBytes;
use nix::unistd::User;

use crate::error::{Code, Error, Result};
use crate::files::create_private_dir;
use crate::journal::DataDir;
use crate::postgres::server_account;

/// It waits for its input to close, which our end brings about even under SIGKILL, and then for the servers to stop.
const JANITOR: &str = r#"read -r _; for _ in 1 2 3 4 5 6 7 8 9 10; do rm -rf -- "$0" && exit; sleep 1; done"#;

pub struct Workspace {
    dir: PathBuf,
    janitor: Child,
    /// Whose the scratch servers are, if not ours.
    pub account: Option<User>,
}

impl Workspace {
    pub fn create(parent: &Path) -> Result<Self> {
        let unusable = |why: std::io::Error| {
            Error::usage(Code::NoRoom, format!("{} cannot hold the files of a rescue", parent.display()))
                .detail(why.to_string())
                .hint("name another directory with --scratch-dir")
        };
        let account = server_account()?;
        let parent = fs_err::canonicalize(parent).map_err(unusable)?;
        let dir = tempfile::Builder::new().prefix("walback-rescue-").tempdir_in(parent).map_err(unusable)?;
        let mut janitor = Command::new("/bin/sh");
        janitor.args(["-c", JANITOR]).arg(dir.path()).process_group(0);
        let janitor = janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        // Only so that the servers' account can get to its own directories.
        fs_err::set_permissions(dir.path(), Permissions::from_mode(if account.is_some() { 0o711 } else { 0o700 }))?;
        Ok(Self { dir: dir.keep(), janitor, account })
    }

    /// A new directory that only we can enter.
    pub fn private(&self, name: &str) -> Result<PathBuf> {
        let dir = self.dir.join(name);
        create_private_dir(&dir)?;
        Ok(dir)
    }

    /// The same, without what an earlier use has left in it.
    pub fn emptied(&self, name: &str) -> Result<PathBuf> {
        fs_err::remove_dir_all(self.private(name)?)?;
        self.private(name)
    }

    /// A new directory that only the servers can enter.
    pub fn for_servers(&self, name: &str) -> Result<PathBuf> {
        let dir = self.private(name)?;
        self.hand_over(&dir).map(|()| dir)
    }

    pub fn hand_over(&self, path: &Path) -> Result<()> {
        let give =
            |owner: &User| fs_err::os::unix::fs::lchown(path, Some(owner.uid.as_raw()), Some(owner.gid.as_raw()));
        Ok(self.account.as_ref().map_or(Ok(()), give)?)
    }

    pub fn path(&self) -> &Path {
        &self.dir
    }

    pub fn require_room(&self, bytes: u64, what: &str) -> Result<()> {
        match DataDir::at(&self.dir).free_bytes() {
            Some(free) if free < bytes => {
                let parent = self.dir.parent().unwrap_or(&self.dir).display();
                Err(Error::failed(Code::NoRoom, format!("there is no room for {what}"))
                    .detail(format!("about {} are needed, and {parent} has {}", HumanBytes(bytes), HumanBytes(free)))
                    .hint("name a larger disk with --scratch-dir"))
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // `wait` closes its input first.
        _ = self.janitor.wait();
    }
}
