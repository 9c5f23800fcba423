//! A program that follows the docs of a release must keep working.

mod commands;
mod names;
mod routes;
