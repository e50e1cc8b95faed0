//! Builds and checks plans.
