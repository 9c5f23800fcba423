//! walback journals every row change of a PostgreSQL database, so that bad work can be taken back while the
//! application runs. Programs use it through its command line or its HTTP API; see the README.

mod api;
mod apply;
mod capture;
mod cli;
mod decode;
mod demo;
mod error;
mod inspect;
mod journal;
mod model;
mod plan;
mod postgres;
mod recover;

pub use cli::main;
