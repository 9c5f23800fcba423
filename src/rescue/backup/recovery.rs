//! Takes one copy of the backup forward through the WAL, and leaves a server at each target on the way.
//!
//! Each must be promoted: a standby keeps the locks of the transaction that it has stopped short of.

use std::path::PathBuf;

use indicatif::HumanBytes;

use super::base::BaseBackup;
use super::files::{Contents, LeftOut};
use super::server::{Server, Target};
use crate::error::{Code, Error, Result};
use crate::model::Lsn;
use crate::postgres::dump;
use crate::rescue::wal::Archive;
use crate::rescue::workspace::Workspace;

pub struct Recovery<'a> {
    workspace: &'a Workspace,
    archive: &'a Archive<'a>,
    postgres: PathBuf,
    leader: Option<Server>,
    position: Lsn,
    /// Last first.
    targets: Vec<Target>,
}

impl<'a> Recovery<'a> {
    /// The program `postgres` of just this major version.
    pub fn find_server(version: u32) -> Result<PathBuf> {
        match dump::find("postgres", version) {
            Ok((program, found)) if found == version => Ok(fs_err::canonicalize(program)?),
            _ => Err(Error::failed(
                Code::WrongVersion,
                format!("no server of PostgreSQL version {version} was found here"),
            )
            .detail("only that version can replay the backup's WAL")
            .hint("install it, with the database's extensions, or give the directory of its programs in PG_BIN")),
        }
    }

    pub fn new(
        (workspace, archive, postgres): (&'a Workspace, &'a Archive<'a>, PathBuf),
        (backup, start): (&BaseBackup, Lsn),
        left_out: LeftOut,
        mut targets: Vec<Target>,
        tell: &dyn Fn(&str),
    ) -> Result<Self> {
        let contents = Contents::of(&backup.dir, &left_out)?;
        let wal = targets.last().map_or(0, |last| last.lsn.0.saturating_sub(start.0));
        // Replay writes about as much as it reads.
        let servers = targets.len() as u64;
        let needed =
            (contents.bytes + wal + 2 * archive.segment_bytes) * servers - contents.bytes * u64::from(backup.is_ours);
        workspace.require_room(needed, "the scratch servers")?;
        tell(&format!(
            "recovering {} of the backup through {} of WAL, which takes up to {} in {}",
            HumanBytes(contents.bytes),
            HumanBytes(wal),
            HumanBytes(needed),
            workspace.path().display()
        ));
        let leader = Server::new(workspace.for_servers("server")?, left_out);
        contents.copy((&backup.dir, &leader.data), backup.is_ours, workspace, &archive.cancel)?;
        targets.reverse();
        Ok(Self { workspace, archive, postgres, leader: Some(leader), position: start, targets })
    }

    fn start(&self, server: &mut Server, target: Target, action: &str) -> Result<()> {
        let wal = (self.archive.timelines.last().0, self.archive.segment_bytes);
        server.start((&self.postgres, self.workspace), (self.position, target, action), wal)
    }

    /// The server for the next target. It is on its way there, and must be waited for.
    pub fn next(&mut self) -> Result<Server> {
        let (target, mut leader) = self.targets.pop().zip(self.leader.take()).expect("there is a target left");
        if self.targets.is_empty() {
            return self.start(&mut leader, target, "promote").map(|()| leader);
        }
        self.start(&mut leader, target, "shutdown")?;
        leader.wait(&self.archive.cancel)?;
        self.position = target.lsn;
        let data = self.workspace.for_servers(&format!("server-{}", self.targets.len()))?;
        let mut server = Server::new(data, leader.left_out.clone());
        let contents = Contents::of(&leader.data, &leader.left_out)?;
        contents.copy((&leader.data, &server.data), false, self.workspace, &self.archive.cancel)?;
        self.leader = Some(leader);
        self.start(&mut server, target, "promote").map(|()| server)
    }
}
