//! The commands that work without a running `serve`.

use std::io::{IsTerminal, Write};
use std::path::Path;

use super::args::{Global, Protection, Serving, Source};
use super::{console::Console, render};
use crate::api::{Door, Service};
use crate::capture::{self, InitOptions, InitReport};
use crate::error::{Error, Result};
use crate::journal::DataDir;
use crate::model::{Outcome, words};
use crate::postgres::Settings;
use crate::recover::Limits;

impl Protection {
    fn apply_settings(&self) -> Result<Option<Settings>> {
        self.apply_url.as_deref().filter(|url| !url.is_empty()).map(Settings::resolve).transpose()
    }

    fn chooses_tables(&self) -> bool {
        let lists = [&self.schema, &self.exclude_table, &self.include_table, &self.no_copies, &self.copies];
        lists.iter().any(|list| !list.is_empty()) || self.attribution || self.no_attribution
    }
}

fn options(protection: &Protection, dry_run: bool) -> Result<InitOptions> {
    Ok(InitOptions {
        plugin: protection.plugin,
        apply_role: protection.apply_settings()?.map(|settings| settings.user),
        slot: protection.slot.clone(),
        schemas: protection.schema.clone(),
        exclude: protection.exclude_table.clone(),
        include: protection.include_table.clone(),
        no_copies: protection.no_copies.clone(),
        copies: protection.copies.clone(),
        attribution: (protection.attribution || protection.no_attribution).then_some(!protection.no_attribution),
        copy_rate: u64::from(protection.copy_rate) << 20,
        dry_run,
    })
}

fn protect(global: &Global, protection: &Protection, dry_run: bool) -> Result<InitReport> {
    let settings = Settings::resolve(&protection.source.source)?;
    capture::init(&settings, &DataDir::at(&global.data_dir), &options(protection, dry_run)?)
}

pub fn init_script(console: Console, global: &Global, protection: &Protection) -> Result<Outcome> {
    let settings = Settings::resolve(&protection.source.source)?;
    let sql = capture::init_script(&settings, &DataDir::at(&global.data_dir), &options(protection, false)?)?;
    if console.json {
        return console.result(&serde_json::json!({ "sql": sql }), |_| String::new());
    }
    Ok(std::io::stdout().write_all(sql.as_bytes()).map(|()| Outcome::Complete)?)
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
    let (settings, dir) = (Settings::resolve(&protection.source.source)?, DataDir::at(&global.data_dir));
    if serving.init {
        match protect(global, protection, false) {
            Ok(report) => report
                .unprotected
                .iter()
                .for_each(|table| tracing::warn!("{:?} is not protected: {}", table.table, table.reason)),
            // A service is started with the same flags on the day that the source is gone, and the journal is needed most.
            Err(error) if dir.identity()?.is_some_and(|identity| capture::is_gone(&error, &settings, &identity)) => {
                tracing::warn!("`init` is left out: {}", error.summary());
            }
            Err(error) => return Err(error),
        }
    } else if protection.chooses_tables() {
        tracing::warn!(
            "the choice of schemas, tables and attribution is made by `init`; without --init it stays as it is"
        );
    }
    let (apply_settings, copy_rate) = (protection.apply_settings()?, u64::from(protection.copy_rate) << 20);
    let limits = Limits { retain: serving.retain.0, max_disk: serving.max_disk };
    crate::api::serve(Service { settings, apply_settings, copy_rate, named_targets, limits }, &dir, door)?;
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
