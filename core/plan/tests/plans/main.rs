//! Checks and simulates plans that are written by hand.

mod cache;
mod checker;
mod devices;
mod simulator;
