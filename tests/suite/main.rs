//! Drives the real binary against real PostgreSQL servers. One executable, so that it links once.

#[path = "../support/mod.rs"]
mod support;

mod archive;
mod attribution;
mod batches;
mod capture;
mod connections;
mod console;
mod copies;
mod defaults;
mod deploys;
mod docs;
mod export;
mod faults;
mod finding;
mod format;
mod harmless;
mod histories;
mod http;
mod interface;
mod link;
mod long_journals;
mod migrations;
mod operating;
mod policies;
mod privacy;
mod proof;
mod races;
mod redo;
mod rehearsing;
mod rescue;
mod reshaping;
mod retention;
mod roles;
mod runbooks;
mod selection;
mod setup;
mod standby;
mod synchronous;
mod teams;
mod traffic;
mod upgrade;
mod wal2json;
