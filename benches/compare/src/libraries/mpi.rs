//! How each MPI library is found, built against and launched.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use super::{JobConfig, JobTransport, compile};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum MpiKind {
    Openmpi,
    /// Open MPI with its messages carried by UCX
    Ucx,
    /// Open MPI with UCC's collectives
    Ucc,
    Mpich,
    Intel,
    /// Intel's oneCCL, on Intel MPI
    Oneccl,
}

/// An installed peer.
#[derive(Clone)]
pub(crate) struct Mpi {
    peer: MpiKind,
    prefix: PathBuf,
    /// What Debian appends to the names of the programs.
    suffix: &'static str,
}

impl MpiKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Openmpi => "Open MPI",
            Self::Ucx => "Open MPI + UCX",
            Self::Ucc => "Open MPI + UCC",
            Self::Mpich => "MPICH",
            Self::Intel => "Intel MPI",
            Self::Oneccl => "oneCCL",
        }
    }

    /// Whether the library is available for this CPU architecture.
    pub(crate) fn exists_here(self) -> bool {
        !self.is_from_intel() || cfg!(target_arch = "x86_64")
    }

    fn is_from_intel(self) -> bool {
        matches!(self, Self::Intel | Self::Oneccl)
    }

    /// Looks in the directory that `cargo xtask setup` fills, and then for Debian's package.
    pub(crate) fn find(self, peers_dir: &Path) -> Option<Mpi> {
        let (directory, debian_suffix) = match self {
            Self::Openmpi => ("openmpi", Some(".openmpi")),
            Self::Ucx | Self::Ucc => ("openmpi", None),
            Self::Mpich => ("mpich", Some(".mpich")),
            Self::Intel => ("intel", None),
            Self::Oneccl => ("oneccl", None),
        };
        let own = Mpi { peer: self, prefix: peers_dir.join(directory), suffix: "" };
        let debian = debian_suffix.map(|suffix| Mpi { peer: self, prefix: "/usr".into(), suffix });
        let is_complete =
            |mpi: &Mpi| ["mpicc", "mpiexec"].iter().all(|name| mpi.path(name).exists());
        [own].into_iter().chain(debian).find(is_complete)
    }
}

impl Mpi {
    pub(crate) fn name(&self) -> &'static str {
        self.peer.name()
    }

    /// The command that starts a job, without the arguments of its ranks. The words of `wrapper`
    /// come before the rank program.
    pub(super) fn launcher(&self, config: &JobConfig, wrapper: &[&OsStr]) -> Result<Command> {
        let program = config.programs.join(format!("{:?}", self.peer));
        let mut mpicc = self.command("mpicc");
        mpicc.envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]);
        if self.peer == MpiKind::Oneccl {
            mpicc.args(["-Wl,--no-as-needed", "-lccl", "-lstdc++"]);
            compile(&mut mpicc, "oneccl.c", &["oneccl_calls.cpp"], &program)?;
        } else {
            compile(&mut mpicc, "mpi.c", &[], &program)?;
        }
        let mut mpiexec = self.command("mpiexec");
        self.configure(&mut mpiexec, config);
        mpiexec.args(["-n", &config.ranks.to_string()]).args(wrapper).arg(program);
        Ok(mpiexec)
    }

    fn path(&self, program: &str) -> PathBuf {
        self.prefix.join(format!("bin/{program}{}", self.suffix))
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.path(program));
        if self.suffix.is_empty() {
            // A library outside the system's directories needs these variables to find its own
            // files.
            let inherited = env::var_os("PATH").unwrap_or_default();
            let path = [self.prefix.join("bin").into_os_string(), inherited].join(":".as_ref());
            command.env("PATH", path).env("LD_LIBRARY_PATH", self.prefix.join("lib"));
        }
        if self.peer.is_from_intel() {
            command
                .env("I_MPI_ROOT", &self.prefix)
                .env("FI_PROVIDER_PATH", self.prefix.join("lib"));
        }
        command
    }

    /// Pins the ranks or makes them yield, restricts the job to `lo`, and allows only the requested
    /// transport.
    fn configure(&self, mpiexec: &mut Command, config: &JobConfig) {
        let tcp = config.transport == JobTransport::Tcp;
        let yielding = config.oversubscribed;
        let mut variables = vec![("UCX_NET_DEVICES", "lo"), ("FI_TCP_IFACE", "lo")];
        // Otherwise a large call's scratch memory is mapped, and faulted in, anew each time.
        variables.extend([("MALLOC_MMAP_MAX_", "0"), ("MALLOC_TRIM_THRESHOLD_", "4294967296")]);
        variables.push(("UCX_TLS", if tcp { "tcp,self" } else { "sm,self" }));
        if tcp {
            // With UCX's own sizes, a large call takes two or three times as long.
            variables.extend([("UCX_TCP_TX_SEG_SIZE", "256k"), ("UCX_TCP_RX_SEG_SIZE", "256k")]);
            variables.push(("UCX_RNDV_THRESH", "inf"));
        }
        let binding = if yielding { "none" } else { "hwthread" };
        match self.peer {
            MpiKind::Openmpi | MpiKind::Ucx | MpiKind::Ucc => {
                mpiexec.args(["--allow-run-as-root", "--use-hwthread-cpus", "--bind-to", binding]);
                variables.extend([
                    ("OMPI_MCA_pml", if self.peer == MpiKind::Ucx { "ucx" } else { "ob1" }),
                    ("OMPI_MCA_btl", if tcp { "self,tcp" } else { "self,sm" }),
                    ("OMPI_MCA_btl_tcp_if_include", "lo"),
                    ("OMPI_MCA_oob_tcp_if_include", "lo"),
                    ("PRTE_MCA_prte_if_include", "lo"),
                ]);
                if yielding {
                    mpiexec.arg("--oversubscribe");
                    variables.push(("OMPI_MCA_mpi_yield_when_idle", "1"));
                }
                if self.peer == MpiKind::Ucx {
                    // By default, Open MPI uses UCX only if there is an RDMA adapter.
                    variables.push(("OMPI_MCA_pml_ucx_tls", "any"));
                    variables.push(("OMPI_MCA_pml_ucx_devices", "any"));
                }
                if self.peer == MpiKind::Ucc {
                    variables.push(("OMPI_MCA_coll_ucc_enable", "1"));
                    variables.push(("OMPI_MCA_coll_ucc_priority", "100"));
                }
            }
            MpiKind::Mpich => {
                mpiexec.args(["-launcher", "fork", "-iface", "lo", "-bind-to", binding]);
                if yielding {
                    variables.push(("MPIR_CVAR_POLLS_BEFORE_YIELD", "1"));
                    // MPICH yields the core only when throttled, and promptly only with a heavy
                    // yield.
                    variables.push(("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1"));
                    variables.push(("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "1"));
                    variables.push(("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1"));
                }
                if tcp {
                    variables.push(("MPIR_CVAR_NOLOCAL", "1"));
                }
            }
            MpiKind::Intel | MpiKind::Oneccl => {
                if self.peer == MpiKind::Oneccl {
                    // A rank has one core, so the calling thread must do the work itself.
                    variables.extend([("CCL_WORKER_OFFLOAD", "0"), ("CCL_ATL_TRANSPORT", "mpi")]);
                    variables.push(("CCL_KVS_IFACE", "lo"));
                }
                mpiexec.args(["-bootstrap", "fork", "-iface", "lo", "-localhost", "127.0.0.1"]);
                if yielding {
                    variables.extend([("I_MPI_PIN", "0"), ("I_MPI_SPIN_COUNT", "1")]);
                    variables.push(("I_MPI_THREAD_YIELD", "2"));
                }
                variables.push(("FI_PROVIDER", "tcp"));
                variables.push(("I_MPI_FABRICS", if tcp { "ofi" } else { "shm" }));
                if tcp {
                    // Otherwise its collectives still go through shared memory.
                    variables.push(("I_MPI_COLL_INTRANODE", "pt2pt"));
                }
            }
        }
        mpiexec.envs(variables);
    }
}
