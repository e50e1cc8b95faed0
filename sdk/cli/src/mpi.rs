//! `oxccl mpi`.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::{ffi::OsStrExt, process::CommandExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::print_error;

const LIBRARY: &str = "liboxccl_mpi.so";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The MPI program, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    /// Replaces this process with the program, so that the launcher's signals and descriptors reach
    /// the program itself.
    pub(crate) fn execute(self) -> u8 {
        let library = match find_library() {
            Ok(library) => library,
            Err(why) => {
                print_error(why);
                return 1;
            }
        };
        // The interposer goes last, because a sanitizer's runtime must be first.
        let mut preloads = env::var_os("LD_PRELOAD").unwrap_or_default();
        preloads.push(if preloads.is_empty() { "" } else { ":" });
        preloads.push(library);
        let (program, args) = self.command.split_first().expect("the parser requires a program");
        let error = Command::new(program).args(args).env("LD_PRELOAD", preloads).exec();
        print_error(format_args!("cannot run {}: {error}", program.display()));
        // These are a shell's statuses.
        if error.kind() == ErrorKind::NotFound { 127 } else { 126 }
    }
}

/// The interposer is in `lib` in an installed tree, and beside the command in cargo's directory.
fn find_library() -> Result<PathBuf, String> {
    let command =
        env::current_exe().map_err(|e| format!("cannot find this command's file: {e}"))?;
    let bin = command.parent().unwrap_or(Path::new("/"));
    let places = [bin.with_file_name("lib").join(LIBRARY), bin.join(LIBRARY)];
    let Some(library) = places.iter().find(|path| path.is_file()) else {
        let installed = places[0].display();
        return Err(format!(
            "{installed} is missing. `cargo xtask dist` installs it, as does the wheel"
        ));
    };
    if library.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Err(format!(
            "cannot preload {}, because LD_PRELOAD splits a path at each space or colon. Install \
             oxccl under a path that has neither",
            library.display()
        ));
    }
    Ok(library.clone())
}
