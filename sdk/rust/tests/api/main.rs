//! The public API, used rightly and wrongly.

#[path = "../common/mod.rs"]
mod common;
#[path = "../support/mod.rs"]
mod support;

mod arguments;
mod collectives;
mod groups;
mod joining;
mod lifetimes;
mod operators;
mod requests;
mod splits;
mod tags;
mod values;
