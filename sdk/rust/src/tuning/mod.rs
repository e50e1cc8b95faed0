//! Measuring a job, and the file that keeps what was measured.

mod file;

pub(crate) use file::load;
