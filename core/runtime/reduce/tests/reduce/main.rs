//! The kernels, against a scalar reference and against the written rules.

mod conversions;
mod custom;
#[cfg(target_arch = "x86_64")]
mod float_mode;
mod harness;
mod matrix;
mod reference;
mod rules;
