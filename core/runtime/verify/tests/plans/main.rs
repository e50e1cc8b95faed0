//! Checks and simulates plans that are written by hand.

mod checker;
mod devices;
mod scans;
