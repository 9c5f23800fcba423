//! A table's rows just after a command, where they cannot be computed again: the next copy, wound back.

use std::path::Path;
use std::sync::Arc;

use crate::error::Result;
use crate::journal::{Event, TableCopy, View, Window};
use crate::model::{ColumnDef, EventId, Image, Note, TableDef, Version};
use crate::repair::digest;
use crate::rows::require_certain;
use crate::spill::HashFile;

pub struct LaterCopy<'a> {
    view: &'a View,
    copy: Arc<TableCopy>,
    rewrite: &'a Version,
    /// For each of the columns, its number in the table if it is needed.
    columns: Vec<Option<i16>>,
}

impl<'a> LaterCopy<'a> {
    /// `versions` are the table's, from the rewrite on. The view must hold all that the copy saw. `None` if the copy
    /// cannot tell the `needed` ones of the columns.
    pub fn new(
        view: &'a View,
        copy: Arc<TableCopy>,
        versions: &'a [Version],
        columns: &[ColumnDef],
        needed: &[bool],
    ) -> Result<Option<Self>> {
        let rewrite = &versions[0];
        let number = |(column, needed): (&ColumnDef, &bool)| {
            if *needed { rewrite.def.column_named(&column.name).map(|column| column.number) } else { None }
        };
        let columns: Vec<_> = columns.iter().zip(needed).map(number).collect();
        let keeps = |version: &Version| {
            let essence = |def: &TableDef, number| def.column(number).map(|c| (c.type_id, c.type_facts.clone()));
            version.def.membership == rewrite.def.membership
                && columns.iter().flatten().all(|number| {
                    version.rewrite_of(*number).is_none()
                        && essence(&version.def, *number) == essence(&rewrite.def, *number)
                })
        };
        let intact = versions[1..].iter().filter(|version| copy.snapshot.sees(version.xid)).all(keeps)
            && view.history().gaps.iter().all(|gap| gap.to_lsn <= rewrite.lsn || gap.from_lsn > copy.lsn);
        let found = Self { view, copy, rewrite, columns };
        let mut truncated = false;
        if intact {
            found.changes(|before, after| {
                truncated |= before.is_none() && after.is_none();
                Ok(())
            })?;
        }

        Ok((intact && !truncated).then_some(found))
    }

    fn narrow<'n>(&self, def: &TableDef, names: impl Iterator<Item = &'n String> + Clone, image: &Image) -> Image {
        let value = |number: &Option<i16>| {
            let name = &def.column((*number)?)?.name;
            image[names.clone().position(|sent| sent == name)?].clone()
        };
        self.columns.iter().map(value).collect()
    }

    /// Each change between the rewrite and the copy. One without images is a TRUNCATE.
    fn changes(&self, mut visit: impl FnMut(Option<Image>, Option<Image>) -> Result<()>) -> Result<()> {
        let (table, after): (_, EventId) = (self.rewrite.def.oid, self.rewrite.since);
        let xids = crate::model::Xid(0)..=self.copy.snapshot.next();
        for entry in self.view.entries(Window { tables: Some([table].into()), xids, ..Window::from_event(after) })? {
            let entry = entry?;
            let mut notes = entry.txn.notes.iter();
            for event in entry.events().take_while(|_| self.copy.snapshot.sees(entry.txn.xid)) {
                match event? {
                    (id, Event::Note) => match notes.next() {
                        Some((_, Note::Truncate(truncated))) if *truncated == table && id > after => visit(None, None)?,
                        _ => {}
                    },
                    (id, Event::Row(row)) if id > after && row.layout.table == table => {
                        require_certain(&row.layout)?;
                        let def = &self.view.catalog().versions_from(table, id)[0].def;
                        let narrow =
                            |image: Image| self.narrow(def, row.layout.columns.iter().map(|c| &c.name), &image);
                        visit(row.before.map(narrow), row.after.map(narrow))?;
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Visits each row in the given columns, with NULL in those that are not needed.
    pub fn rows(&self, scratch: &Path, visit: &mut dyn FnMut(Image) -> Result<()>) -> Result<()> {
        let mut added = HashFile::new(scratch.into(), 12 << 20);
        // Moves an image's count by one if `when` holds of it, and says whether it did.
        let mut count = |image: &Image, by: i64, when: fn(i64) -> bool| -> Result<bool> {
            let old = added.get(digest(image))? as i64;
            if when(old) {
                added.set(digest(image), (old + by) as u64)?;
            }
            Ok(when(old))
        };
        self.changes(|before, after| {
            before.map(|image| count(&image, -1, |_| true)).transpose()?;
            after.map(|image| count(&image, 1, |_| true)).transpose().map(drop)
        })?;
        let def = &self.copy.table;
        self.view.copies().read(&self.copy, |image| {
            let image = self.narrow(def, def.columns.iter().filter(|c| !c.generated).map(|c| &c.name), &image);
            if count(&image, -1, |old| old > 0)? { Ok(()) } else { visit(image) }
        })?;
        self.changes(|before, _| match before {
            Some(image) if count(&image, 1, |old| old < 0)? => visit(image),
            _ => Ok(()),
        })
    }
}
