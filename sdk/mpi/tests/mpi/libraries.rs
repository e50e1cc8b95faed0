//! The MPI libraries, and how to build a program for each and launch it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex, OnceLock},
};

use oxccl_harness::site::installed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mpi {
    OpenMpi4,
    OpenMpi5,
    Mpich4,
    Mpich5,
    /// MPICH 5's library with the standard's ABI.
    StandardAbi,
    Intel,
}

use Mpi::*;

/// The newest of each implementation, for tests of what does not depend on the ABI.
pub(crate) const NEWEST: [Mpi; 2] = [OpenMpi5, Mpich5];

impl Mpi {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let intel = cfg!(target_arch = "x86_64").then_some(Intel);
        [OpenMpi4, OpenMpi5, Mpich4, Mpich5, StandardAbi].into_iter().chain(intel)
    }

    pub(crate) fn is_open_mpi(self) -> bool {
        matches!(self, OpenMpi4 | OpenMpi5)
    }

    /// The library's own directory, unless it is Debian's.
    fn prefix(self) -> Option<String> {
        let directory = match self {
            OpenMpi4 | Mpich4 => return None,
            OpenMpi5 => "openmpi",
            Mpich5 | StandardAbi => "mpich",
            Intel => "intel",
        };
        Some(installed("OXCCL_TEST_PEERS", directory))
    }

    fn tool(self, name: &str) -> String {
        match self.prefix() {
            Some(prefix) => format!("{prefix}/bin/{name}"),
            None => format!("{name}.{}", if self.is_open_mpi() { "openmpi" } else { "mpich" }),
        }
    }

    /// The launcher, with its options for a job on one host.
    pub(crate) fn launcher(self) -> String {
        let options = match self {
            OpenMpi4 | OpenMpi5 => "--allow-run-as-root --oversubscribe --bind-to none",
            Intel => "-bootstrap fork -iface lo -localhost 127.0.0.1",
            _ => "",
        };
        format!("{} {options}", self.tool("mpiexec"))
    }

    /// Makes the library find its files, and yield while it waits. The library must not read a
    /// peer's memory, so that a large message needs progress from its sender.
    pub(crate) fn variables(self) -> Vec<(&'static str, String)> {
        let fixed = [
            ("OMPI_MCA_mpi_yield_when_idle", "1"),
            ("OMPI_MCA_pml", "ob1"),
            ("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1"),
            ("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "1"),
            ("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1"),
            ("UCX_TLS", "sysv,tcp,self"),
            ("I_MPI_FABRICS", "shm"),
            ("I_MPI_PIN", "0"),
            ("I_MPI_SPIN_COUNT", "1"),
            ("I_MPI_THREAD_YIELD", "2"),
        ];
        let mut variables = Vec::from_iter(fixed.map(|(name, value)| (name, value.into())));
        if self == OpenMpi4 {
            variables.push(("OMPI_MCA_btl_vader_single_copy_mechanism", "none".into()));
            variables.push(("OMPI_MCA_osc", "pt2pt".into()));
        }
        if let Some(prefix) = self.prefix().filter(|_| self == Intel) {
            variables.push(("LD_LIBRARY_PATH", format!("{prefix}/lib")));
            variables.push(("FI_PROVIDER_PATH", format!("{prefix}/lib")));
            variables.push(("I_MPI_ROOT", prefix));
        }
        variables
    }

    /// Builds the file `source` of `programs` with `flags`, once in a run, and returns the result.
    pub(crate) fn build(self, source: &str, flags: &str) -> String {
        static BUILT: Mutex<BTreeMap<String, Arc<OnceLock<PathBuf>>>> = Mutex::new(BTreeMap::new());
        let name = format!("{self:?}-{source}{}", flags.replace(' ', ""));
        let cell = BUILT.lock().unwrap().entry(name.clone()).or_default().clone();
        cell.get_or_init(|| self.compile(source, flags, &name)).to_str().unwrap().into()
    }

    fn compile(self, source: &str, flags: &str, name: &str) -> PathBuf {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mpi").join(name);
        fs::create_dir_all(&directory).unwrap();
        let is_fortran = source.ends_with(".F90");
        let mut compiler = Command::new(self.tool(match self {
            _ if is_fortran => "mpif90",
            _ if source.ends_with(".cpp") => "mpicxx",
            StandardAbi => "mpicc_abi",
            _ => "mpicc",
        }));
        compiler.current_dir(&directory).envs(self.variables());
        compiler.envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]);
        compiler.envs([("OMPI_FC", "gfortran"), ("MPICH_FC", "gfortran")]);
        compiler.arg(program(source)).args(flags.split_whitespace()).args(["-o", "program"]);
        compiler.args(self.prefix().map(|prefix| format!("-Wl,-rpath,{prefix}/lib")));
        if !is_fortran {
            compiler.args([
                "-Wall",
                "-Wno-stringop-overflow",
                "-Werror",
                "-fwrapv",
                "-pthread",
                "-lm",
            ]);
        }
        assert_succeeds(&mut compiler);
        directory.join("program")
    }
}

pub(crate) fn program(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(name)
}

pub(crate) fn assert_succeeds(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
