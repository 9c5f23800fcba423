//! walback journals every row change of a PostgreSQL database, so that bad work can be taken back while the
//! application runs. Programs use it through its command line or its HTTP API; see the README. With the
//! `testcontainers` feature, the module `containers` gives Rust tests a protected database.
#![cfg_attr(not(any(test, fuzzing)), warn(clippy::disallowed_methods, clippy::disallowed_types))]

mod api;
mod apply;
mod background;
mod capture;
mod cli;
#[cfg(feature = "testcontainers")]
pub mod containers;
mod decode;
mod demo;
mod error;
mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod inspect;
mod journal;
mod model;
mod plan;
mod postgres;
mod recover;
mod rehearse;

pub use cli::main;
