//! The commands that work without a running `serve`.

use std::{io::IsTerminal, path::Path};

use super::args::{Global, Protection, Serving, Source};
use super::{console::Console, render};
use crate::api::Door;
use crate::capture::{self, InitOptions, InitReport};
use crate::error::{Error, Kind, Result};
use crate::journal::DataDir;
use crate::model::{Outcome, words};
use crate::postgres::Settings;

fn protect(global: &Global, protection: &Protection, dry_run: bool) -> Result<InitReport> {
    let options = InitOptions {
        slot: protection.slot.clone(),
        schemas: protection.schema.clone(),
        exclude: protection.exclude_table.clone(),
        include: protection.include_table.clone(),
        no_copies: protection.no_copies.clone(),
        copies: protection.copies.clone(),
        attribution: (protection.attribution || protection.no_attribution).then_some(!protection.no_attribution),
        copy_rate: u64::from(protection.copy_rate) << 20,
        dry_run,
    };
    capture::init(&Settings::resolve(&protection.source.source)?, &DataDir::at(&global.data_dir), &options)
}

pub fn init(console: Console, global: &Global, protection: &Protection, dry_run: bool) -> Result<Outcome> {
    let report = protect(global, protection, dry_run)?;
    console.result(&report, render::init).map(|_| report.outcome)
}

pub fn serve(global: &Global, serving: &Serving) -> Result<Outcome> {
    let Serving { protection, listen, tls_cert, tls_key, read_token, named_target: named, .. } = serving;
    let read = |typed: &String| {
        let bad = || Error::usage("bad_target", "--named-target cannot be read").hint("write NAME=URL");
        let (name, url) = typed.split_once('=').filter(|(_, url)| url.contains(['=', ':'])).ok_or_else(bad)?;
        crate::recover::check_name("target", name)?;
        Settings::resolve_with(url, &|_| None).map(|_| (name.to_owned(), url.to_owned()))
    };
    let named_targets = named.iter().filter(|typed| !typed.is_empty()).map(read).collect::<Result<_>>()?;
    let (pair, tokens) = (tls_cert.as_ref().zip(tls_key.as_ref()), [global.token.as_ref(), read_token.as_ref()]);
    let door = Door::open(listen, pair, serving.allow_plain_http, tokens)?;
    if serving.init {
        match protect(global, protection, false) {
            Ok(report) => report
                .unprotected
                .iter()
                .for_each(|table| tracing::warn!("{:?} is not protected: {}", table.table, table.reason)),
            // A service is started with the same flags on the day that the source is gone, and the journal is needed most.
            Err(error)
                if (error.kind == Kind::Unavailable || error.is_state("3D000"))
                    && DataDir::at(&global.data_dir).identity()?.is_some() =>
            {
                tracing::warn!("`init` is left out: {}", error.summary());
            }
            Err(error) => return Err(error),
        }
    } else if [
        &protection.schema,
        &protection.exclude_table,
        &protection.include_table,
        &protection.no_copies,
        &protection.copies,
    ]
    .iter()
    .any(|list| !list.is_empty())
        || protection.attribution
        || protection.no_attribution
    {
        tracing::warn!(
            "the choice of schemas, tables and attribution is made by `init`; without --init it stays as it is"
        );
    }
    crate::api::serve(
        Settings::resolve(&protection.source.source)?,
        &DataDir::at(&global.data_dir),
        door,
        u64::from(protection.copy_rate) << 20,
        named_targets,
    )?;
    Ok(Outcome::Complete)
}

pub fn uninstall(console: Console, global: &Global, source: &Source, yes: bool) -> Result<Outcome> {
    let settings = Settings::resolve(&source.source)?;
    if !yes && std::io::stdin().is_terminal() {
        console.confirm(&format!(
            "Stop protecting {}? Nothing in its journal can be undone afterwards.",
            settings.database
        ))?;
    }
    console.result(&capture::uninstall(&settings, &DataDir::at(&global.data_dir))?, |report| match report.was_installed {
        false => format!("walback is not installed in {}.", report.database),
        true => format!(
            "Removed walback from {}, and gave {} the replica identity back.\nThe data directory is untouched; delete it when you no longer need its journal.",
            report.database,
            words::count(report.tables as u64, "table")
        ),
    })
}

pub fn demo(console: Console, keep: bool, stop: Option<&Path>) -> Result<Outcome> {
    match stop {
        Some(dir) => crate::demo::stop(dir)
            .and_then(|()| console.result(&serde_json::json!({}), |_| "Stopped and deleted.".into())),
        None => console.result(&crate::demo::run(keep, &|text| console.tell(text))?, crate::demo::Report::text),
    }
}

pub fn completions(console: Console, shell: clap_complete::Shell) -> Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut <super::args::Cli as clap::CommandFactory>::command(), "walback", &mut script);
    let script = String::from_utf8_lossy(&script);
    console.result(&serde_json::json!({ "script": script }), |_| script.replace('\t', "    "))
}
