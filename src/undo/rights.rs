//! Whether the role that runs undos could do so, found by trying.

use tokio_util::sync::CancellationToken;

use super::{UndoService, evaluate};
use crate::capture::{Rights, Server};
use crate::error::{Code, Error, Result};
use crate::model::words;

impl UndoService {
    /// An error if no undo could run, and otherwise warnings.
    pub fn examine_applier(&self, cancel: &CancellationToken) -> Result<Vec<Error>> {
        let session = evaluate::connect(self, cancel, false)?;
        let server = Server::read(&session)?;
        let rights = Rights::read(&session)?;
        let too_little = (!rights.unwritable.is_empty()).then(|| {
            Error::failed(Code::CannotWrite, format!("the role {} cannot repair some tables", server.role))
                .detail(words::list(&rights.unwritable))
                .hint("make it a member of their owners, with BYPASSRLS if row security is forced; or name a role that is with --apply-url")
        });
        Ok(too_little.into_iter().collect())
    }
}
