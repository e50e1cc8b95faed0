//! Compiles the functions that stable Rust cannot define.

fn main() {
    println!("cargo::rerun-if-changed=src/log.c");
    cc::Build::new().file("src/log.c").compile("oxccl_nccl_log");
}
