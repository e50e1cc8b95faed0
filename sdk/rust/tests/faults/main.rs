//! A call ends, whatever goes wrong, with an error that names the rank and the cause.

#[path = "../cast/mod.rs"]
mod cast;
#[path = "../common/mod.rs"]
mod common;
#[path = "../support/mod.rs"]
mod support;

mod absences;
mod algorithms;
mod confinement;
mod deadlines;
mod deaths;
mod descriptors;
mod exhaustion;
mod forks;
mod lateness;
mod mismatches;
mod plugins;
mod recovery;
mod signals;
mod stage;
