//! Builds one rank's plan. An algorithm writes its steps into a [`Builder`], which works out their
//! dependencies from the [`Layout`] of the call's buffers. Nothing here does I/O.

#![forbid(unsafe_code)]

mod builder;
mod hazards;
mod layout;
mod range_map;
mod span;

pub use builder::Builder;
pub use layout::{Extent, Layout, Memory};
pub use range_map::RangeMap;
pub use span::{Source, Span};
