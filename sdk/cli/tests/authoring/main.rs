//! What a plugin's author meets: the templates, the check, and releases other than this one.

#[path = "../common/mod.rs"]
mod common;
mod outside;
mod releases;
mod templates;
