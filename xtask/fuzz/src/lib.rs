//! Fuzz targets: each parser of bytes from a peer or a file, wrapped as a [`FuzzTarget`] that
//! panics if the parser misbehaves.
//!
//! `cargo xtask fuzz` runs them under libFuzzer. The parsers of peers' bytes are private to their
//! crates, which show them only to a build with `--cfg fuzzing` and keep their property tests.

#![forbid(unsafe_code)]

mod files;
#[cfg(fuzzing)]
mod peers;

/// One parser.
pub struct FuzzTarget {
    /// What `cargo xtask fuzz` calls it.
    pub name: &'static str,
    /// Inputs that it accepts, from which mutation starts.
    pub seeds: &'static [&'static [u8]],
    /// Parses, and checks what must hold for any input.
    pub run: fn(&[u8]),
}

/// Every target that this build has.
pub fn targets() -> impl Iterator<Item = &'static FuzzTarget> {
    let targets = files::TARGETS.iter();
    #[cfg(fuzzing)]
    let targets = targets.chain(peers::TARGETS);
    targets
}
