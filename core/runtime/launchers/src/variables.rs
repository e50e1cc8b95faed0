//! Reads the variables that launchers set. An empty variable counts as unset.

use std::{env, num::NonZeroU16, str::FromStr};

use crate::Result;

/// A type that a variable can hold.
pub(crate) trait EnvValue: FromStr {
    const EXPECTED: &str;
}

impl EnvValue for usize {
    const EXPECTED: &str = "a whole number";
}

impl EnvValue for NonZeroU16 {
    const EXPECTED: &str = "a port from 1 to 65535";
}

impl EnvValue for String {
    const EXPECTED: &str = "text";
}

pub(crate) fn is_set(name: &str) -> bool {
    env::var_os(name).is_some_and(|text| !text.is_empty())
}

pub(crate) fn optional<T: EnvValue>(name: &str) -> Result<Option<T>> {
    let Some(text) = env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(None) };
    let value = text.to_str().and_then(|text| text.trim().parse().ok());
    value.map(Some).ok_or_else(|| format!("{name} is {text:?}, and must be {}", T::EXPECTED))
}

/// Reads a variable that the detected launcher must have set.
pub(crate) fn required<T: EnvValue>(name: &str) -> Result<T> {
    optional(name)?.ok_or_else(|| unset_error(name))
}

pub(crate) fn unset_error(name: &str) -> String {
    format!(
        "{name} is not set. Start the program with `oxccl run`, torchrun, mpirun or srun, or set \
         RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT and OXCCL_JOB_KEY, a secret of at least 16 \
         bytes, for every rank"
    )
}

/// Joins the values of some variables into a string that identifies the job.
pub(crate) fn identity(names: &[&str]) -> String {
    format!("{:?}", Vec::from_iter(names.iter().map(env::var_os)))
}
