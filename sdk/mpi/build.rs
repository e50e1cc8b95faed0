//! Keeps `dlclose` from unmapping the library under its threads, and makes `MPI_X` call this
//! library's own `PMPI_X`.

fn main() {
    println!(
        "cargo::rustc-cdylib-link-arg=-Wl,-soname,liboxccl_mpi.so,-z,nodelete,-Bsymbolic-functions"
    );
}
