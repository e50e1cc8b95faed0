//! The library as a C program uses it, on a machine with no GPU.

mod common;

use std::{collections::BTreeSet, fs, process::Command};

use common::{exports, library, output, run_cases, source};

#[test]
fn calls() {
    run_cases("calls", |_| {});
}

#[test]
fn lifecycle() {
    run_cases("lifecycle", |_| {});
}

#[test]
fn interposed() {
    run_cases("interposed", |_| {});
}

#[test]
fn it_exports_what_the_header_declares_and_an_alias_for_each_function() {
    let header = fs::read_to_string(source("include/nccl.h")).unwrap();
    let declared = BTreeSet::from_iter(header.lines().filter_map(|line| {
        let rest = line.strip_prefix("ncclResult_t ").or(line.strip_prefix("const char *"))?;
        Some(rest.split_once('(')?.0.to_owned())
    }));
    let (functions, aliases): (BTreeSet<_>, BTreeSet<_>) =
        exports(&library()).into_iter().partition(|name| name.starts_with("nccl"));
    assert_eq!(Vec::from_iter(declared.difference(&functions)), [""; 0]);
    assert_eq!(aliases, functions.iter().map(|name| format!("p{name}")).collect());
    assert_eq!((declared.len(), functions.len()), (40, 97));
    assert!(output(Command::new("readelf").arg("-d").arg(library())).contains("[libnccl.so.2]"));
}

#[test]
fn the_header_is_plain_c99() {
    let flags = ["-std=c99", "-pedantic-errors", "-Wall", "-Werror", "-fsyntax-only"];
    output(Command::new("cc").args(flags).arg(source("include/nccl.h")));
}
