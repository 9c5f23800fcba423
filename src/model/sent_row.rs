//! A row change read by the definitions of its own time, and the foreign keys of that time.

use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{Catalog, EventId, Image, Object, ObjectId, ObjectKind, Oid, Op, RowChange, TableDef, Transaction, Value};

/// A foreign key between two top tables.
#[derive(Clone)]
pub struct Reference {
    pub child: Oid,
    pub parent: Oid,
    pub columns: Vec<ObjectId>,
    pub referenced: Vec<ObjectId>,
    /// A change to the parent writes the child.
    pub has_action: bool,
}

impl Reference {
    pub fn of(key: &Object, root: impl Fn(Oid) -> Oid) -> Option<Self> {
        let parent = key.link("references").first().filter(|_| key.facet("inherited").is_none())?;
        let definition = key.text("definition");
        Some(Self {
            child: root(key.unit.1),
            parent: root(parent.1),
            columns: key.link("columns").to_vec(),
            referenced: key.link("references").to_vec(),
            has_action: definition.contains(" CASCADE") || definition.contains(" SET "),
        })
    }
}

impl Catalog {
    pub fn references_at(&self, id: EventId) -> Vec<Reference> {
        let keys = self.objects.all_at(id).filter(|object| object.kind == ObjectKind::Constraint);
        keys.filter_map(|key| Reference::of(key, |table| self.root_at(table, id))).collect()
    }

    /// Whether a transaction deletes from a table that this one refers to, so that its own deletes may follow from those.
    pub fn deletes_parents_of(&self, table: Oid, txn: &Transaction) -> bool {
        let parts = self.objects.within(ObjectId::relation(table));
        let mut parents = parts.filter_map(|part| Some(self.root(part.link("references").first()?.1)));
        let is_deleted_from =
            |parent| txn.counts.iter().any(|(own, counts)| counts.deletes > 0 && self.root(*own) == parent);
        parents.any(|parent| parent != table && is_deleted_from(parent))
    }

    /// The top of the tree that the table was in at an event or, if none, is in by now.
    pub fn root_at(&self, table: Oid, id: EventId) -> Oid {
        self.def_at(table, id).map(|def| def.root).filter(|root| *root != table).unwrap_or_else(|| self.root(table))
    }
}

/// Columns go by their numbers in the top table.
#[derive(Clone, Copy)]
pub struct SentRow<'a> {
    catalog: &'a Catalog,
    pub id: EventId,
    pub change: &'a RowChange,
    pub top: &'a TableDef,
}

impl<'a> SentRow<'a> {
    /// `None` if its table is unknown.
    pub fn new(catalog: &'a Catalog, id: EventId, change: &'a RowChange) -> Option<Self> {
        let top = catalog.def_at(catalog.root_at(change.layout.table, id), id)?;
        Some(Self { catalog, id, change, top })
    }

    pub fn op(&self) -> Op {
        Op::of(&self.change.before, &self.change.after)
    }

    /// The row afterwards or, if it is deleted, before.
    pub fn image(&self) -> &'a Image {
        self.change.after.as_ref().or(self.change.before.as_ref()).expect("a change has an image")
    }

    pub fn images(&self) -> impl Iterator<Item = &'a Image> {
        self.change.before.iter().chain(&self.change.after)
    }

    pub fn named<'i>(&self, image: &'i Image, name: &str) -> Option<&'i Value> {
        Some(&image[self.change.layout.columns.iter().position(|sent| sent.name == name)?])
    }

    pub fn value<'i>(&self, image: &'i Image, column: i16) -> Option<&'i Value> {
        self.named(image, &self.top.column(column)?.name)
    }

    /// The columns whose text an update changed.
    pub fn changed(&self) -> impl Iterator<Item = &'a super::ColumnDef> {
        let pairs = self.change.before.iter().flatten().zip(self.change.after.iter().flatten());
        let differing = pairs.zip(&self.change.layout.columns).filter(|((before, after), _)| before != after);
        differing.filter_map(|(_, sent)| self.top.column_named(&sent.name))
    }

    /// The value that it gives a column, by an insert or by changing it.
    pub fn written(&self, column: i16) -> Option<&'a Value> {
        let after = self.value(self.change.after.as_ref()?, column)?;
        let before = self.change.before.as_ref().and_then(|before| self.value(before, column));
        (before != Some(after)).then_some(after)
    }

    /// A hash of what tells the row from the others of its table: its key, or else all of it.
    pub fn identity(&self, image: &Image) -> u128 {
        match &self.top.key {
            Some(key) => hash(self.top.oid.into(), key.columns.iter().filter_map(|own| self.value(image, *own))),
            None => hash(self.top.oid.into(), image),
        }
    }

    /// A hash of the values in one side of a foreign key. `None` if one is NULL, so that it refers to nothing.
    pub fn link(&self, image: &Image, columns: &[ObjectId]) -> Option<u128> {
        let value = |column: &ObjectId| {
            let name = &self.catalog.def_at(column.1, self.id)?.column(column.2 as i16)?.name;
            self.named(image, name).filter(|value| value.is_some())
        };
        Some(hash(0, columns.iter().map(value).collect::<Option<Vec<_>>>()?))
    }

    /// For people, such as `id=7`. Empty without a key.
    pub fn key_in_words(&self) -> String {
        let pair =
            |name: String| Some(format!("{name}={}", self.catalog.encoding.text(self.named(self.image(), &name)?)?));
        self.top.key_names().into_iter().filter_map(pair).collect::<Vec<_>>().join(",")
    }
}

/// A quick hash of some values.
pub fn hash<'v>(seed: u64, values: impl IntoIterator<Item = &'v Value>) -> u128 {
    values.into_iter().fold(seed.into(), |hash: u128, value| {
        xxh3_128_with_seed(value.as_deref().unwrap_or(b"\0"), hash as u64) ^ hash.rotate_left(64)
    })
}
