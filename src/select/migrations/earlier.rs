//! The migrations that a version table held before the journal's first write to it.

use tokio_util::sync::CancellationToken;

use super::records::Migration;
use super::tools::VersionTable;
use crate::error::Result;
use crate::journal::View;
use crate::rows::SchemaMapping;

/// The names of each, in the order in which they were applied. `first` is the table's first migration in the journal.
pub fn applied_before(view: &View, first: &Migration) -> Result<Vec<Vec<String>>> {
    if let Some(name) = &first.replaces {
        return Ok(vec![vec![name.clone()]]);
    }
    let record = &first.records[0];
    let def = view.catalog().versions_from(first.table, record.events.start.saturating_sub(1)).first();
    let Some((def, table)) = def.and_then(|own| Some((&own.def, VersionTable::of(view, &own.def)?))) else {
        return Ok(Vec::new());
    };
    let mut rows = Vec::new();
    let place = (record.events.start, record.xid);
    SchemaMapping::plain(view, None).read_past(
        def.oid,
        place,
        (&view.scratch(), &CancellationToken::new()),
        &mut |image| {
            let value = |name: &str| {
                let at =
                    def.columns.iter().filter(|column| !column.generated).position(|column| column.name == name)?;
                view.catalog().encoding.text(&image[at])
            };
            let names = table.names(value);
            let order = table.tool.order.and_then(value).or(names.first().cloned());
            rows.extend(order.filter(|_| !names.is_empty()).map(|order| (order.parse::<i128>().ok(), order, names)));
            Ok(())
        },
    )?;
    rows.sort();
    Ok(rows.into_iter().map(|(.., names)| names).collect())
}
