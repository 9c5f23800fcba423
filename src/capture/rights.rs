//! What a session's role may do with the protected tables. Unlike [`Server`], it takes longer the more of them there are.

use serde::Deserialize;

use super::Server;
use crate::error::{Code, Error, Result};
use crate::model::words;
use crate::postgres::Session;

/// Some of the protected tables that the role cannot read, and that it cannot write.
#[derive(Deserialize)]
pub struct Rights {
    unreadable: Vec<String>,
    pub unwritable: Vec<String>,
}

impl Rights {
    pub fn read(session: &Session) -> Result<Self> {
        session.json(include_str!("../../sql/table_rights.sql"), &[])
    }

    /// What walback has to do without, for lack of them.
    pub fn shortfalls(&self, server: &Server) -> impl Iterator<Item = Error> {
        let no_triggers = (server.has_publications() && !server.publishes_all).then(|| {
            Error::failed(Code::NoEventTriggers, "schema changes cannot be undone or redone")
                .detail("there are no event triggers, so altering or dropping a protected table makes a gap")
                .hint("have a superuser run the script of `walback init --sql`, then run `walback init`")
        });
        let unreadable = (!self.unreadable.is_empty()).then(|| {
            Error::failed(Code::CannotRead, format!("the role {} cannot take copies or points", server.role))
                .detail(format!("it may not read all of {}", words::list(&self.unreadable)))
                .hint("grant it pg_read_all_data, and give it BYPASSRLS if there is row security")
        });
        no_triggers.into_iter().chain(unreadable)
    }
}
