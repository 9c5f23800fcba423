//! Tables as they are now, and how an older row image maps onto them.
//!
//! A partitioned table counts as one table, so that a row can be followed from one partition to another.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::journal::View;
use crate::model::{ColumnDef, EventId, Image, Layout, Oid, TableDef, Value, Version, keywords::except_table};

#[derive(Debug)]
pub struct Shape {
    pub oid: Oid,
    pub name: String,
    pub def: Arc<TableDef>,
    /// Without the generated ones, which the server computes. Images have exactly these.
    pub columns: Vec<ColumnDef>,
    /// Empty if it has none.
    pub key: Vec<usize>,
    /// The columns that decide which partition a row is in.
    pub routing: Vec<usize>,
}

impl Shape {
    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }
}

/// How the rows of a table can be told apart over a stretch of its history.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Following {
    Key,
    /// The key may repeat inside a transaction, so only the whole image will do.
    DeferrableKey,
    /// The table is a multiset.
    Image,
}

enum Source {
    Column(usize),
    /// For a column that was added later.
    Constant(Value),
}

pub struct Projection {
    pub shape: Arc<Shape>,
    pub following: Following,
    /// `None` when the image fits as it is.
    sources: Option<Vec<Source>>,
}

impl Projection {
    pub fn apply(&self, image: Image) -> Image {
        let Some(sources) = &self.sources else { return image };
        let value = |source: &Source| match source {
            Source::Column(at) => image[*at].clone(),
            Source::Constant(value) => value.clone(),
        };
        sources.iter().map(value).collect()
    }
}

pub type Projected = Result<Rc<Projection>, Rc<Error>>;

/// By the layout's address, and the number of table versions from the row's time on. The value keeps that address alive.
type Projections = FxHashMap<(*const Layout, usize), (Arc<Layout>, Projected)>;

pub struct Shapes {
    pub view: View,
    shapes: RefCell<FxHashMap<Oid, Arc<Shape>>>,
    projections: RefCell<Projections>,
}

const TEXT_TYPES: [Oid; 2] = [25, 1043];

impl Shapes {
    pub fn new(view: &View) -> Self {
        Self { view: view.clone(), shapes: RefCell::default(), projections: RefCell::default() }
    }

    pub fn shape(&self, root: Oid) -> Option<Arc<Shape>> {
        let catalog = self.view.catalog();
        let def = catalog.now(root)?;
        let build = || {
            let columns: Vec<_> = def.columns.iter().filter(|column| !column.generated).cloned().collect();
            let numbers = def.key.iter().flat_map(|key| &key.columns);
            let key = numbers.filter_map(|number| columns.iter().position(|column| column.number == *number)).collect();
            let routes = |name: &String| {
                catalog.current().any(|other| other.root == root && other.partition_columns.contains(name))
            };
            let routing = (0..columns.len()).filter(|at| def.partitioned && routes(&columns[*at].name)).collect();
            Arc::new(Shape { oid: root, name: def.qualified(), def: def.clone(), columns, key, routing })
        };
        Some(self.shapes.borrow_mut().entry(root).or_insert_with(build).clone())
    }

    /// Fails, saying why, unless the journal tells all that has happened to the table's rows since event `id`.
    pub fn project(&self, layout: &Arc<Layout>, id: EventId) -> Projected {
        let versions = self.view.catalog().versions_from(layout.table, id);
        let mut cache = self.projections.borrow_mut();
        let build = || (layout.clone(), self.build(layout, id, versions).map(Rc::new).map_err(Rc::new));
        cache.entry((Arc::as_ptr(layout), versions.len())).or_insert_with(build).1.clone()
    }

    fn build(&self, layout: &Layout, id: EventId, versions: &[Version]) -> Result<Projection> {
        let name = crate::model::name::qualified(&layout.schema, &layout.name);
        let leave_out = &format!(
            "leave the table out with {}, or select only later work",
            except_table(&self.view.catalog().name(layout.table))
        );
        let unprotected = |detail: String| {
            Error::refused("gap", format!("{name} was not protected throughout")).detail(detail).hint(leave_out)
        };
        let changed = |detail: String| {
            Error::refused(
                "schema_changed",
                format!("the rows of {name} cannot be followed through a later schema change"),
            )
            .detail(detail)
            .hint(leave_out)
        };
        let Some((Version { def: then, .. }, later)) = versions.split_first() else {
            let hint = format!(
                "run `walback init` if `status` lacks the table, then leave it out with {}",
                except_table(&name)
            );
            return Err(unprotected("its rows were written before its definition was journaled".into()).hint(hint));
        };
        if then.membership.is_none() || !layout.full {
            let reason = then.obstacle.as_deref().unwrap_or("it lacked REPLICA IDENTITY FULL");
            return Err(unprotected(format!("its updates and deletes were not journaled: {reason}")));
        }
        for version in later {
            let when = format!("at LSN {}", version.lsn);
            if version.dropped {
                return Err(changed(format!("it was dropped {when}")));
            } else if version.def.membership != then.membership {
                return Err(unprotected(format!("its protection lapsed {when}")));
            } else if version.rewritten {
                return Err(changed(format!("it was rewritten {when}, which replaces values without journaling them")));
            } else if version.def.root != then.root {
                return Err(changed(format!("it was attached to or detached from a partitioned table {when}")));
            }
        }
        let described =
            |column: &&ColumnDef| !column.generated || layout.columns.iter().any(|sent| sent.name == column.name);
        let sent = layout.columns.iter().map(|column| (&column.name, column.type_id));
        let shape = self
            .shape(then.root)
            .filter(|_| then.columns.iter().filter(described).map(|c| (&c.name, c.type_id)).eq(sent));
        let shape = shape.ok_or_else(|| changed("its definition changed while the event triggers were off".into()))?;

        let now = later.last().map_or(then, |version| &version.def);
        let source = |column: &ColumnDef| {
            let unfit = |what: &str| changed(format!("its column {} {what}", column.name));
            let number = now.column_named(&column.name).ok_or_else(|| unfit("is missing from a partition"))?.number;
            let states: Vec<&ColumnDef> = versions.iter().filter_map(|version| version.def.column(number)).collect();
            let first = states[0];
            let same_type = |c: &ColumnDef| {
                c.type_id == first.type_id || [c, first].iter().all(|c| TEXT_TYPES.contains(&c.type_id))
            };
            let facts_hold =
                |pair: &[&ColumnDef]| pair[0].type_facts.iter().all(|fact| pair[1].type_facts.contains(fact));
            if first.generated {
                return Err(unfit("was generated then, and its values were not journaled"));
            } else if !states.iter().all(|state| same_type(state)) || !states.windows(2).all(facts_hold) {
                return Err(unfit("has another type now, or its type was altered"));
            }
            let at = layout
                .columns
                .iter()
                .position(|sent| sent.name == first.name)
                .filter(|_| then.column(number).is_some());
            Ok(at.map_or_else(|| Source::Constant(first.missing.clone().map(Bytes::from)), Source::Column))
        };
        let sources: Vec<Source> = shape.columns.iter().map(source).collect::<Result<_>>()?;
        let fits = sources.len() == layout.columns.len()
            && sources.iter().enumerate().all(|(at, source)| matches!(source, Source::Column(from) if *from == at));

        // A key made since then says nothing about the rows of that time.
        let key_then =
            self.view.catalog().versions_from(shape.oid, id).first().and_then(|version| version.def.key.as_ref());
        let following = match &shape.def.key {
            Some(key) if Some(key) == key_then && key.deferrable => Following::DeferrableKey,
            Some(key) if Some(key) == key_then => Following::Key,
            _ => Following::Image,
        };
        Ok(Projection { shape, following, sources: (!fits).then_some(sources) })
    }
}

/// The first 16 bytes of the SHA-256 of `row(…)::text`, so the server can compute the same for a live row.
pub fn digest<'a>(values: impl IntoIterator<Item = &'a Value>) -> u128 {
    let mut record = Vec::with_capacity(256);
    record.push(b'(');
    for (at, value) in values.into_iter().enumerate() {
        if at > 0 {
            record.push(b',');
        }
        let special = |byte: &u8| matches!(byte, b'"' | b'\\' | b'(' | b')' | b',' | b' ' | b'\t'..=b'\r');
        match value {
            None => {}
            Some(text) if !text.is_empty() && !text.iter().any(special) => record.extend_from_slice(text),
            Some(text) => {
                record.push(b'"');
                for piece in text.split_inclusive(|byte| matches!(byte, b'"' | b'\\')) {
                    record.extend_from_slice(piece);
                    record.extend(piece.last().filter(|byte| matches!(byte, b'"' | b'\\')));
                }
                record.push(b'"');
            }
        }
    }
    record.push(b')');
    u128::from_be_bytes(*Sha256::digest(&record).first_chunk().expect("SHA-256 has 32 bytes"))
}
