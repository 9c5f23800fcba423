//! Whether the role that runs undos could do so, found by trying, and whether it can do too much.

use tokio_util::sync::CancellationToken;

use super::{Recovery, judge};
use crate::capture::{Rights, Server};
use crate::error::{Error, Result};
use crate::model::words;

impl Recovery {
    /// An error if no undo could run, and otherwise warnings.
    pub fn examine_applier(&self, cancel: &CancellationToken) -> Result<Vec<Error>> {
        let session = judge::connect(self, cancel, false)?;
        let (server, rights) = (Server::read(&session)?, Rights::read(&session)?);
        let too_little = (!rights.unwritable.is_empty()).then(|| {
            Error::failed("cannot_write", format!("the role {} cannot repair some tables", server.role))
                .detail(words::list(&rights.unwritable))
                .hint("make it a member of their owners, with BYPASSRLS if row security is forced; or name a role that is with --apply-url")
        });
        let too_much = (server.superuser && !rights.plainly_owned.is_empty()).then(|| {
            Error::failed("superuser_applies", "an undo would run the code of a table's owner as a superuser")
                .detail(format!("these belong to other roles: {}", words::list(&rights.plainly_owned)))
                .hint("unless you trust them with that, give `serve` a role with only their rights in --apply-url")
        });
        Ok(too_little.into_iter().chain(too_much).collect())
    }
}
