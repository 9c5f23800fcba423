//! The rows that restored rows will refer to. One that was replaced under its key is a stranger, which no constraint shows.

use std::collections::BTreeSet;
use std::path::Path;

use super::rows::{digest, stored};
use super::schema::Description;
use crate::error::Result;
use crate::model::{Image, ObjectId, Oid, Reference, TableDef};
use crate::spill::HashFile;

/// A foreign key between top tables, with the names of its columns in each.
struct Link {
    child: (Oid, Vec<String>),
    parent: (Oid, Vec<String>),
    /// The damage took some references away, or may have taken all.
    has_lost_some: bool,
    has_lost_all: bool,
}

pub struct Parents {
    links: Vec<Link>,
    /// Each reference that was taken away, by its link and its values.
    lost: HashFile,
}

fn key(link: usize, names: &[String], def: &TableDef, image: &Image) -> Option<u128> {
    let value =
        |name: &String| image.get(stored(def).position(|column| column.name == *name)?).filter(|own| own.is_some());
    Some(digest(names.iter().map(value).collect::<Option<Vec<_>>>()?) ^ (link as u128) << 32)
}

impl Parents {
    /// `reshaped` are the tables whose rows may come back from a copy.
    pub fn new(state: &Description, reshaped: &BTreeSet<Oid>, scratch: &Path) -> Self {
        let root = |table: Oid| state.tables.get(&table).map_or(table, |def| def.root);
        let name = |column: &ObjectId| Some(state.tables.get(&column.1)?.column(column.2 as i16)?.name.clone());
        let link = |own: Reference| Link {
            has_lost_some: false,
            has_lost_all: reshaped.iter().any(|table| root(*table) == own.child),
            child: (own.child, own.columns.iter().filter_map(name).collect()),
            parent: (own.parent, own.referenced.iter().filter_map(name).collect()),
        };
        let links = state.objects().filter_map(|object| Reference::of(object, root)).map(link).collect();
        Self { links, lost: HashFile::new(scratch.into(), 8 << 20) }
    }

    /// Takes note of a change that is a part of the damage.
    pub fn damage(&mut self, def: &TableDef, before: &Image, after: Option<&Image>) -> Result<()> {
        for (at, link) in self.links.iter_mut().enumerate().filter(|(_, own)| own.child.0 == def.root) {
            let old = key(at, &link.child.1, def, before);
            if let Some(old) = old.filter(|_| after.is_none_or(|after| key(at, &link.child.1, def, after) != old)) {
                link.has_lost_some = true;
                self.lost.set(old, 1)?;
            }
        }
        Ok(())
    }

    /// The top tables that have such rows.
    pub fn tables(&self) -> BTreeSet<Oid> {
        self.links.iter().filter(|link| link.has_lost_some || link.has_lost_all).map(|link| link.parent.0).collect()
    }

    /// The top tables whose restored rows may refer to this one.
    pub fn children_of(&mut self, def: &TableDef, image: &Image) -> Result<Vec<Oid>> {
        let mut children = Vec::new();
        for (at, link) in self.links.iter().enumerate().filter(|(_, own)| own.parent.0 == def.root) {
            let lost = key(at, &link.parent.1, def, image).map(|key| self.lost.get(key)).transpose()?;
            children.extend((link.has_lost_all || lost != Some(0) && link.has_lost_some).then_some(link.child.0));
        }
        Ok(children)
    }
}
