//! The public API, used rightly and wrongly.

mod arguments;
mod collectives;
mod groups;
mod joining;
mod lifetimes;
mod operators;
mod requests;
mod scans;
mod sharing;
mod splits;
mod tags;
mod untyped;
mod values;
mod waits;
