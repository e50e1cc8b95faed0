//! `librccl.so.1` as a C program uses it, on a machine with no GPU.

#[path = "../../tests/common/mod.rs"]
mod common;

use std::process::Command;

use common::{declared, exports, library, output, run_cases, source};

#[test]
fn rccls_own_calls() {
    run_cases("rccl", |_| {});
}

#[test]
fn nccls_calls() {
    run_cases("configs", |_| {});
}

#[test]
fn it_has_rccls_name_and_exports_what_both_headers_declare() {
    let exported = exports(&library());
    let own = declared("rccl/rccl.h");
    assert_eq!(own.len(), 3);
    for name in declared("nccl.h").union(&own) {
        assert!(exported.contains(name) && exported.contains(&format!("p{name}")), "{name}");
    }
    assert!(output(Command::new("readelf").arg("-d").arg(library())).contains("[librccl.so.1]"));
    let demangled = output(Command::new("nm").args(["-DC", "--defined-only"]).arg(library()));
    assert!(demangled.contains("ncclCommDump(ncclComm*, std::unordered_map<"));
}

#[test]
fn the_header_is_plain_c99() {
    let flags = ["-std=c99", "-pedantic-errors", "-Wall", "-Werror", "-fsyntax-only"];
    output(Command::new("cc").args(flags).arg(source("include/rccl/rccl.h")));
}
