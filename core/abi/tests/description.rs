//! Checks the ABI against `interface.txt`. Every line of that file must stay true, and the lines
//! are worded so that only appending to the ABI keeps them all true.

use std::{
    collections::{BTreeSet, HashSet},
    env, fs,
};

use abi_stable::{
    StableAbi,
    type_layout::{TLData, TLField, TLFields, TypeLayout},
};
use oxccl_abi::{DeviceFifo, DeviceFlag, DeviceSlotFlags, DeviceStatus, KernelState, ModuleRef};

const DIRECTORY: &str = env!("CARGO_MANIFEST_DIR");

type Lines = BTreeSet<String>;

/// The fields of a type, and what must never change about it as a whole.
fn shape(layout: &TypeLayout) -> (TLFields, String) {
    let room = format!("size {}, alignment {}", layout.size(), layout.alignment());
    match layout.data() {
        TLData::PrefixType(table) => (
            table.fields,
            format!("a table that grows after its first {}", table.first_suffix_field),
        ),
        TLData::Struct { fields } | TLData::Union { fields } => {
            (fields, format!("{:?}, {room}, fields {}", layout.repr_attr(), fields.len()))
        }
        TLData::Enum(choice) => {
            let variants = Vec::from_iter(choice.variant_names_iter().zip(choice.field_count));
            (choice.fields, format!("{room}, variants {variants:?} as {:?}", choice.discriminants))
        }
        TLData::Primitive(_) | TLData::Opaque => {
            (TLFields::from_fields(&[], layout.shared_vars()), room)
        }
    }
}

fn is_own(layout: &TypeLayout) -> bool {
    layout.package() == env!("CARGO_PKG_NAME")
}

/// A type's name, with the arguments that abi_stable leaves out of those of its own containers.
fn name(layout: &TypeLayout) -> String {
    let fields = shape(layout).0.iter().map(|field| field.layout());
    let arguments: Vec<&TypeLayout> = match layout.data() {
        // Each trait has one, in a module that is named for the trait.
        _ if layout.name() == "VTable" => {
            return layout.mod_path().to_string().rsplit("::").next().unwrap().into();
        }
        _ if is_own(layout) => Vec::new(),
        TLData::Enum(_) => fields.collect(),
        _ => {
            let markers = fields.filter(|field| field.name() == "PhantomData");
            markers.flat_map(|marker| marker.generics().type_params()).map(|get| get()).collect()
        }
    };
    match Vec::from_iter(arguments.into_iter().map(name)).join(", ") {
        list if list.is_empty() => {
            Vec::from_iter(layout.full_type().to_string().split_whitespace()).join(" ")
        }
        list => format!("{}<{list}>", layout.name()),
    }
}

/// The types that a field's functions take and return.
fn signature(field: &TLField) -> impl Iterator<Item = &'static TypeLayout> {
    field.function_range().iter().flat_map(|function| {
        let answer = function.return_type_layout().map_or(<()>::LAYOUT, |layout| layout());
        function.param_type_layouts.iter().map(|layout| layout()).chain([answer])
    })
}

/// Describes those of the `roots`, and of the types that they lead to, that this crate declares.
fn describe_types(roots: &[&'static TypeLayout]) -> Lines {
    let mut lines = Lines::new();
    let mut seen = HashSet::new();
    let mut pending = roots.to_vec();
    while let Some(layout) = pending.pop() {
        if !seen.insert(layout.get_utypeid()) {
            continue;
        }
        let (fields, whole) = shape(layout);
        let owner = is_own(layout).then(|| name(layout));
        lines.extend(owner.as_ref().map(|owner| format!("{owner} is {whole}")));
        for (index, field) in fields.iter().enumerate() {
            let mut parts = Vec::from_iter(signature(&field).map(name));
            let text = match parts.pop() {
                Some(answer) => format!("fn({}) -> {answer}", parts.join(", ")),
                None => name(field.layout()),
            };
            let line = |owner| format!("{owner}.{index:02} is {}: {text}", field.name());
            lines.extend(owner.as_ref().map(line));
            pending.extend(signature(&field).chain([field.layout()]));
        }
        pending.extend(layout.phantom_fields().iter().map(|field| field.layout()));
        pending.extend(layout.generics().type_params().iter().map(|layout| layout()));
    }
    lines
}

/// Describes the constants and named values in `source`, which are compiled into every plugin.
/// A hidden constant only tunes oxccl's own crates, and may change.
fn describe_values(source: &str) -> Lines {
    let mut lines = Lines::new();
    let mut set = None;
    for line in source.replace("#[doc(hidden)]\npub const", "const").lines() {
        if let Some(constant) = line.strip_prefix("pub const ") {
            lines.insert(constant.trim_end_matches(';').into());
        } else if line == "open_enum! {" {
            set = Some("");
        } else if line == "}" {
            set = None;
        } else if let Some(name) = &mut set
            && !line.trim().starts_with("//")
        {
            *name = line.trim().strip_suffix(" {").unwrap_or(name);
            lines
                .extend(line.trim().split_once(", \"").map(|value| format!("{name}::{}", value.0)));
        }
    }
    lines
}

fn describe() -> Lines {
    // All but the first are in memory that both sides use, and in no signature.
    let mut lines = describe_types(&[
        ModuleRef::LAYOUT,
        DeviceFlag::LAYOUT,
        DeviceStatus::LAYOUT,
        DeviceFifo::LAYOUT,
        DeviceSlotFlags::LAYOUT,
        KernelState::LAYOUT,
    ]);
    for file in fs::read_dir(format!("{DIRECTORY}/src")).unwrap() {
        lines.extend(describe_values(&fs::read_to_string(file.unwrap().path()).unwrap()));
    }
    lines
}

#[test]
fn the_interface_has_only_been_appended_to() {
    let path = format!("{DIRECTORY}/interface.txt");
    let present = describe();
    let order = env::var("OXCCL_TEST_REGENERATE").ok();
    if order.as_deref() != Some("break") {
        let stored = fs::read_to_string(&path).unwrap();
        let untrue = Vec::from_iter(stored.lines().filter(|&line| !present.contains(line)));
        assert!(
            untrue.is_empty(),
            "plugins count on these lines of interface.txt, which are no longer true:\n{}\n\
             Append instead, as docs/plugins.md says. For a new major version, run\n\
             OXCCL_TEST_REGENERATE=break cargo test -p oxccl-abi",
            untrue.join("\n")
        );
    }
    if order.is_some() {
        let text = String::from_iter(present.iter().map(|line| format!("{line}\n")));
        fs::write(&path, text).unwrap();
    }
    let stored = Lines::from_iter(fs::read_to_string(&path).unwrap().lines().map(String::from));
    let unstored = Vec::from_iter(present.difference(&stored).map(String::as_str));
    assert!(
        unstored.is_empty(),
        "nothing holds these appended lines until they are in interface.txt:\n{}\n\
         Store them with OXCCL_TEST_REGENERATE=1 cargo test -p oxccl-abi",
        unstored.join("\n")
    );
}

/// A small interface, with changes.
macro_rules! sample {
    ($name:ident { $($value:tt)* } { $($table:tt)* }) => {
        #[allow(dead_code, unreachable_pub)]
        mod $name {
            #[repr(C)]
            #[derive(abi_stable::StableAbi)]
            pub struct Value { $($value)* }

            #[repr(C)]
            #[derive(abi_stable::StableAbi)]
            #[sabi(kind(Prefix(prefix_ref = Root)))]
            pub struct Table {
                #[sabi(last_prefix_field)]
                pub first: extern "C" fn(Value) -> u8,
                $($table)*
            }
        }
    };
}

sample!(stored { a: u32, b: u8 } { pub second: extern "C" fn(u8), });
sample!(appended { a: u32, b: u8 } { pub second: extern "C" fn(u8), pub third: u32, });
sample!(inserted { a: u32, b: u8 } { pub third: u32, pub second: extern "C" fn(u8), });
sample!(removed { a: u32, b: u8 } {});
sample!(retyped { a: u32, b: u8 } { pub second: extern "C" fn(i8), });
sample!(padded { a: u32, b: u8, c: u8 } { pub second: extern "C" fn(u8), });
sample!(reordered { b: u8, a: u32 } { pub second: extern "C" fn(u8), });

#[test]
fn only_an_append_leaves_the_lines_of_a_type_true() {
    let holds =
        |layout| describe_types(&[stored::Root::LAYOUT]).is_subset(&describe_types(&[layout]));
    assert!(holds(appended::Root::LAYOUT));
    let changes = [
        inserted::Root::LAYOUT,
        removed::Root::LAYOUT,
        retyped::Root::LAYOUT,
        padded::Root::LAYOUT,
        reordered::Root::LAYOUT,
    ];
    assert_eq!(changes.map(holds), [false; 5]);
}

#[test]
fn every_value_and_constant_has_a_line() {
    let lines = describe();
    let of_collectives = lines.iter().filter(|line| line.starts_with("Collective::"));
    assert_eq!(of_collectives.count(), oxccl_abi::Collective::ALL.len());
    assert!(lines.contains("DataType::OPAQUE = 255") && lines.contains("NET_QUEUE: usize = 32"));
}
