//! A call ends, whatever goes wrong, with an error that names the rank and the cause.

#[path = "../common/mod.rs"]
mod common;
#[path = "../support/mod.rs"]
mod support;

mod absences;
mod confinement;
mod deadlines;
mod mismatches;
mod plugins;
mod signals;
