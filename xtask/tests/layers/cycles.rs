//! A crate's top-level modules must not import each other in a cycle. Cargo enforces the same rule
//! between crates.
//!
//! A top-level module has one job. The files inside it may import each other, as the `impl` blocks
//! of one type must.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use crate::workspace::{crates_in, tokens};

/// The names that follow a `::`, given the tokens after it: one, or those of a list in braces.
fn heads<'a>(tokens: &[&'a str]) -> Vec<&'a str> {
    let mut heads = Vec::new();
    let mut depth = 0;
    for (index, &token) in tokens.iter().enumerate() {
        match token {
            "{" => depth += 1,
            "}" => depth -= 1,
            _ if index == 0 || depth == 1 && matches!(tokens[index - 1], "{" | ",") => {
                heads.push(token)
            }
            _ => {}
        }
        if depth == 0 {
            break;
        }
    }
    heads
}

/// The top-level modules that are in a cycle, or between two.
fn cycles(sources: &[(PathBuf, String)]) -> Vec<String> {
    let module_of = |path: &Path| path.iter().next().unwrap().to_str().unwrap().replace(".rs", "");
    let (roots, others): (Vec<_>, Vec<_>) =
        sources.iter().partition(|it| matches!(&*module_of(&it.0), "lib" | "main"));
    let modules = BTreeSet::from_iter(others.iter().map(|file| module_of(&file.0)));

    // A name that the root exports stands for the module that it comes from.
    let mut homes =
        BTreeMap::from_iter(modules.iter().map(|module| (module.as_str(), module.as_str())));
    for root in roots.iter().map(|root| tokens(&root.1)) {
        for statement in root.split(|&token| token == ";").filter(|it| it.contains(&"use")) {
            let mut home = None;
            for pair in statement.windows(2) {
                if modules.contains(pair[0]) && pair[1] == "::" {
                    home = Some(pair[0]);
                } else if let Some(home) = home.filter(|_| pair[1].starts_with(char::is_alphabetic))
                {
                    homes.entry(pair[1]).or_insert(home);
                }
            }
        }
    }

    let mut edges = BTreeSet::new();
    for (path, text) in others {
        let own = module_of(path);
        let tokens = tokens(text);
        let is_top =
            path.iter().count() == 1 || path.iter().nth(1).is_some_and(|it| it == "mod.rs");
        for (index, pair) in tokens.windows(2).enumerate() {
            if pair == ["crate", "::"] || is_top && pair == ["super", "::"] {
                let imported =
                    heads(&tokens[index + 2..]).into_iter().filter_map(|it| homes.get(it));
                edges.extend(
                    imported.filter(|&&it| it != own).map(|it| (own.clone(), it.to_string())),
                );
            }
        }
    }

    // An edge from a module that nothing imports, or to one that imports nothing, is in no cycle.
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| {
            before.iter().any(|it| it.1 == *from) && before.iter().any(|it| it.0 == *to)
        });
        if edges == before {
            return edges.into_iter().map(|(from, to)| format!("{from} -> {to}")).collect();
        }
    }
}

#[test]
fn modules_have_no_import_cycle() {
    // abi_stable compares the paths of types, so the modules of the ABI cannot change.
    let crates = crates_in("").into_iter().filter(|found| found.directory != Path::new("core/abi"));
    let found = crates.map(|found| (&found.directory, cycles(&found.sources())));
    let found = Vec::from_iter(found.filter(|found| !found.1.is_empty()));
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn a_cycle_is_found_through_the_root_and_in_a_list() {
    let cycles_with = |last: &str| {
        let files = [
            ("lib.rs", "mod a; mod b; mod c; pub use a::{First, Second};"),
            ("a.rs", "use crate::{b::{Second, Third}, Own};"),
            ("b/inner.rs", "fn f() { crate::c::g() }"),
            ("c/mod.rs", last),
        ];
        cycles(&files.map(|(path, text)| (path.into(), text.into())))
    };
    assert_eq!(cycles_with("use super::Second;"), ["a -> b", "b -> c", "c -> a"]);
    assert!(cycles_with("// use crate::Second;").is_empty());
}
