//! Reads the variables that launchers set. An empty one counts as unset.

use std::{env, num::NonZeroU16, str::FromStr};

use crate::Result;

/// A type that a variable can hold.
pub(crate) trait Value: FromStr {
    const WANTED: &str;
}

impl Value for usize {
    const WANTED: &str = "a whole number";
}

impl Value for NonZeroU16 {
    const WANTED: &str = "a port from 1 to 65535";
}

impl Value for String {
    const WANTED: &str = "text";
}

pub(crate) fn is_set(name: &str) -> bool {
    env::var_os(name).is_some_and(|text| !text.is_empty())
}

pub(crate) fn optional<T: Value>(name: &str) -> Result<Option<T>> {
    let Some(text) = env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(None) };
    let value = text.to_str().and_then(|text| text.trim().parse().ok());
    value.map(Some).ok_or_else(|| format!("{name} is {text:?}, and must be {}", T::WANTED))
}

/// A variable that every launcher of some kind sets.
pub(crate) fn required<T: Value>(name: &str) -> Result<T> {
    optional(name)?.ok_or_else(|| unset(name))
}

pub(crate) fn unset(name: &str) -> String {
    format!(
        "{name} is not set. Start the program with `oxccl run`, torchrun, mpirun or srun, or set \
         RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT and OXCCL_JOB_KEY, a secret of at least 16 \
         bytes, for every rank"
    )
}

/// The values of some variables, which together tell one job from another.
pub(crate) fn identity(names: &[&str]) -> String {
    format!("{:?}", Vec::from_iter(names.iter().map(env::var_os)))
}
