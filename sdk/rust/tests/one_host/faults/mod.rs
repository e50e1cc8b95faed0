//! A call ends, whatever goes wrong, with an error that names the rank and the cause.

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
mod processes;
mod recovery;
mod signals;
