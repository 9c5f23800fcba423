//! `--user` and `--app`, and what the journal cannot tell about them.

use crate::model::{Author, name};

#[derive(Clone, Default)]
pub struct Authors {
    roles: Vec<String>,
    /// In the syntax of LIKE.
    applications: Vec<String>,
}

impl Authors {
    pub fn new(roles: &[String], applications: &[String]) -> Self {
        // As it was typed, and as SQL would read it.
        let folded = roles
            .iter()
            .filter_map(|typed| Some(name::parts(typed).ok().filter(|parts| parts.len() == 1)?[0].folded()));
        Self {
            roles: roles.iter().cloned().chain(folded).collect(),
            applications: applications.iter().map(|typed| name::wildcards(typed)).collect(),
        }
    }

    pub fn is_anyone(&self) -> bool {
        self.roles.is_empty() && self.applications.is_empty()
    }

    pub fn admit(&self, author: Option<&Author>) -> bool {
        let Some(author) = author else { return self.is_anyone() };
        (self.roles.is_empty() || self.roles.iter().any(|role| *role == author.role || author.acting_as.contains(role)))
            && (self.applications.is_empty()
                || self.applications.iter().any(|pattern| name::like(pattern, &author.application)))
    }
}
