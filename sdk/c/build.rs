//! Gives the library NCCL's name, and keeps `dlclose` from unmapping it under its threads.
//!
//! Calls inside the library bind to its own functions. A profiler replaces `ncclAllReduce` and calls
//! `pncclAllReduce`, which must not lead back to the profiler.

fn main() {
    println!(
        "cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2,-z,nodelete,-Bsymbolic-functions"
    );
}
