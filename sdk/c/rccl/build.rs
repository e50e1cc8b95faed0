//! Turns RCCL's own calls on, and links the library as `../build.rs` does, under RCCL's name.

fn main() {
    println!("cargo::rustc-cfg=rccl");
    println!(
        "cargo::rustc-cdylib-link-arg=-Wl,-soname,librccl.so.1,-z,nodelete,-Bsymbolic-functions"
    );
}
