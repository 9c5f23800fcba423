//! The flags that several commands share.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use crate::select::Selection;

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Where the journal, plans and token are kept
    #[arg(long, global = true, env = "WALBACK_DATA_DIR", default_value = "walback-data", value_name = "DIR")]
    pub data_dir: PathBuf,
    /// Where `serve` listens [default: as noted in the data directory, else http://127.0.0.1:7654]
    #[arg(long, global = true, env = "WALBACK_URL")]
    pub url: Option<String>,
    /// The API's token [default: the one in the data directory]
    #[arg(long, global = true, env = "WALBACK_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// Trust these certificates for HTTPS, in place of the system's
    #[arg(long, global = true, env = "WALBACK_CA_CERT", value_name = "FILE")]
    pub ca_cert: Option<PathBuf>,
    /// How the log on standard error is written
    #[arg(long, global = true, env = "WALBACK_LOG_FORMAT", default_value = "text", value_name = "FORMAT")]
    pub log_format: LogFormat,
    /// Print one JSON document
    #[arg(long, global = true, env = "WALBACK_JSON", value_parser = clap::builder::FalseyValueParser::new())]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub struct Source {
    /// The database, as a URL or as key=value settings
    #[arg(long, env = "WALBACK_SOURCE", hide_env_values = true, value_name = "URL")]
    pub source: String,
}

#[derive(Args)]
pub struct Paging {
    /// How many to show
    #[arg(long, short = 'n', default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..=1000), value_name = "N")]
    pub limit: u16,
    /// Go on from where the last page ended
    #[arg(long)]
    pub cursor: Option<String>,
}

#[derive(Args)]
pub struct Selecting {
    #[command(flatten)]
    pub select: Selection,
    /// Leave this work out, as in --except "table=doc where='tenant = 7'"
    #[arg(long, value_name = "GROUP", help_heading = "Selection")]
    pub except: Vec<String>,
}

#[derive(Args, Default)]
pub struct Running {
    /// Do not ask before executing
    #[arg(long, short)]
    pub yes: bool,
    /// Start the job and return at once
    #[arg(long)]
    pub detach: bool,
}
