//! Tests from a plugin author's side: the templates, the conformance check, and other releases of
//! the ABI.

#[path = "../common/mod.rs"]
mod common;
mod outside;
mod releases;
mod templates;
