//! What one plan takes the tables to be: as they would be without its selected commands.

use std::rc::Rc;

use super::conversion::Converter;
use super::replacements::Replacements;
use crate::ddl::{LeftOutTables, SchemaDiff, WantedSchema};
use crate::error::Result;
use crate::journal::View;
use crate::model::{Catalog, EventId, Image, ObjectId, Oid, TableDef, Xid};
use crate::repair::{EventClass, EventClasses};

/// A database that the operator restored from a backup.
pub trait Backup {
    /// Whether it has the table, with just these columns.
    fn has(&self, table: &TableDef) -> Result<bool>;

    /// The columns that are not generated.
    fn read(&self, table: &TableDef, visit: &mut dyn FnMut(Image) -> Result<()>) -> Result<()>;
}

pub struct SchemaMapping {
    pub wanted_schema: WantedSchema,
    pub diff: SchemaDiff,
    /// Absent when nothing is selected yet.
    pub classes: Option<EventClasses>,
    pub spared: LeftOutTables,
    /// Without it old values are left as they were, which is enough to tell whether they changed.
    pub converter: Option<Rc<dyn Converter>>,
    pub backup: Option<Rc<dyn Backup>>,
    pub replacements: Rc<Replacements>,
}

impl SchemaMapping {
    /// The tables as they are.
    pub fn plain(view: &View, converter: Option<Rc<dyn Converter>>) -> Self {
        Self {
            wanted_schema: WantedSchema::unchanged(view),
            diff: SchemaDiff::default(),
            classes: None,
            spared: LeftOutTables::new(),
            converter,
            backup: None,
            replacements: Rc::default(),
        }
    }

    pub fn start(&self) -> EventId {
        self.classes.as_ref().map_or(0, |classes| classes.start)
    }

    /// What a command or a TRUNCATE is to one table.
    pub fn class(&self, xid: Xid, id: EventId, table: Oid) -> EventClass {
        match self.classes.as_ref().map_or(EventClass::Kept, |classes| classes.of(xid, id, None)) {
            EventClass::Selected if self.spared.get(&id).is_some_and(|spared| spared.contains(&table)) => {
                EventClass::Kept
            }
            class => class,
        }
    }

    /// The table that stands for this one now.
    pub fn lineage(&self, table: Oid) -> Oid {
        self.wanted_schema.lineages.of(ObjectId::relation(table)).1
    }

    /// The top of the partition tree that the table should be in.
    pub fn root(&self, catalog: &Catalog, table: Oid) -> Oid {
        let lineage = self.lineage(table);
        match self.wanted_schema.changed.get(&ObjectId::relation(lineage)) {
            Some((Some(wanted), _)) => match wanted.link("parents") {
                // Until it is attached again, its rows cannot be found through its parent.
                _ if self
                    .wanted_schema
                    .live(wanted.id)
                    .is_some_and(|live| live.link("parents") != wanted.link("parents")) =>
                {
                    lineage
                }
                [parent] if wanted.facet("bound").is_some() => self.root(catalog, parent.1),
                _ => lineage,
            },
            _ => match catalog.versions(lineage).last().map(|last| &last.def) {
                Some(def) if def.root != lineage && def.parents.len() == 1 => self.root(catalog, def.parents[0]),
                _ => lineage,
            },
        }
    }

    /// Whether the plan drops the live table, or one of its columns.
    pub fn shrinks(&self, table: Oid) -> bool {
        let mut removed = self.diff.remove.range(ObjectId::relation(table)..=ObjectId::column(table, i16::MAX));
        removed.any(|lineage| !self.diff.make.contains(lineage))
    }

    pub fn is_doomed(&self, table: Oid) -> bool {
        self.wanted_schema.is_doomed(ObjectId::relation(self.lineage(table)))
    }
}
