//! The library as a C program uses it, on a machine with no GPU.

mod common;

use std::{collections::BTreeSet, process::Command};

use common::{declared, exports, library, output, run_cases, source};

#[test]
fn calls() {
    run_cases("calls", |_| {});
}

#[test]
fn lifecycle() {
    run_cases("lifecycle", |_| {});
}

#[test]
fn growing() {
    run_cases("growing", |_| {});
}

#[test]
fn configs() {
    run_cases("configs", |_| {});
}

#[test]
fn encryption() {
    run_cases("encryption", |_| {});
}

#[test]
fn interposed() {
    run_cases("interposed", |_| {});
}

#[test]
fn it_exports_what_the_header_declares_and_an_alias_for_each_function() {
    let declared = declared("nccl.h");
    let (functions, aliases): (BTreeSet<_>, BTreeSet<_>) =
        exports(&library()).into_iter().partition(|name| name.starts_with("nccl"));
    assert_eq!(Vec::from_iter(declared.difference(&functions)), [""; 0]);
    assert_eq!(aliases, functions.iter().map(|name| format!("p{name}")).collect());
    assert_eq!((declared.len(), functions.len()), (61, 97));
    assert!(output(Command::new("readelf").arg("-d").arg(library())).contains("[libnccl.so.2]"));
}

#[test]
fn the_header_is_plain_c99() {
    let flags = ["-std=c99", "-pedantic-errors", "-Wall", "-Werror", "-fsyntax-only"];
    output(Command::new("cc").args(flags).arg(source("include/nccl.h")));
}
