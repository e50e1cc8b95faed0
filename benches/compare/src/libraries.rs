//! How each library is found, built against and launched.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::options::{Peer, Transport};

/// What all jobs have in common.
pub(crate) struct Setting<'a> {
    pub(crate) ranks: usize,
    pub(crate) transport: Transport,
    /// The ranks outnumber the cores, so none is pinned and each should yield while it waits.
    pub(crate) oversubscribed: bool,
    /// The elements in each buffer.
    pub(crate) capacity: usize,
    /// A temporary folder.
    pub(crate) scratch: &'a Path,
}

pub(crate) enum Library {
    Oxccl { shared_buffers: bool },
    Mpi(Mpi),
}

/// An installed peer.
pub(crate) struct Mpi {
    peer: Peer,
    prefix: PathBuf,
    /// What Debian appends to the names of the programs.
    suffix: &'static str,
}

impl Peer {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Openmpi => "Open MPI",
            Self::Ucc => "Open MPI + UCC",
            Self::Mpich => "MPICH",
            Self::Intel => "Intel MPI",
        }
    }

    /// Looks in the folder that `cargo xtask setup` fills, then for Debian's package.
    pub(crate) fn find(self, peers_dir: &Path) -> Option<Library> {
        let (folder, debian_suffix) = match self {
            Self::Openmpi => ("openmpi", Some(".openmpi")),
            Self::Ucc => ("openmpi", None),
            Self::Mpich => ("mpich", Some(".mpich")),
            Self::Intel => ("intel", None),
        };
        let own = Mpi { peer: self, prefix: peers_dir.join(folder), suffix: "" };
        let debian = debian_suffix.map(|suffix| Mpi { peer: self, prefix: "/usr".into(), suffix });
        let is_whole = |mpi: &Mpi| ["mpicc", "mpiexec"].iter().all(|name| mpi.path(name).exists());
        [own].into_iter().chain(debian).find(is_whole).map(Library::Mpi)
    }
}

impl Library {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Oxccl { shared_buffers: false } => "oxccl",
            Self::Oxccl { shared_buffers: true } => "oxccl, shared buffers",
            Self::Mpi(mpi) => mpi.peer.name(),
        }
    }

    pub(crate) fn is_peer(&self) -> bool {
        matches!(self, Self::Mpi(_))
    }

    /// The command that starts a job whose ranks connect to `socket`. A peer's output goes to
    /// `log`; oxccl's stays visible, since its settings may ask for some.
    pub(crate) fn launcher(&self, setting: &Setting, socket: &Path, log: File) -> Result<Command> {
        let (ranks, capacity) = (setting.ranks.to_string(), setting.capacity.to_string());
        match self {
            Self::Oxccl { shared_buffers } => {
                let own = env::current_exe()?;
                let mut command = Command::new(own.with_file_name("oxccl"));
                command.args(["run", "--np", &ranks, "--"]);
                command.arg(own.with_file_name("oxccl-compare-rank")).arg(socket).arg(capacity);
                command.arg(if *shared_buffers { "shared" } else { "private" });
                if setting.transport == Transport::Tcp {
                    command.envs([("OXCCL_SHM_DISABLE", "1"), ("OXCCL_P2P_DISABLE", "1")]);
                }
                Ok(command)
            }
            Self::Mpi(mpi) => {
                let program = socket.with_extension("rank");
                mpi.compile(&program)?;
                let mut command = mpi.command("mpiexec");
                mpi.configure(&mut command, setting);
                command.args(["-n", &ranks]).arg(program).arg(socket).arg(capacity);
                command.stdout(log.try_clone()?).stderr(log);
                Ok(command)
            }
        }
    }
}

impl Mpi {
    fn path(&self, program: &str) -> PathBuf {
        self.prefix.join(format!("bin/{program}{}", self.suffix))
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.path(program));
        if self.suffix.is_empty() {
            // Outside the system's folders, its programs find each other and its libraries by variable.
            let inherited = env::var_os("PATH").unwrap_or_default();
            let path = [self.prefix.join("bin").into_os_string(), inherited].join(":".as_ref());
            command.env("PATH", path).env("LD_LIBRARY_PATH", self.prefix.join("lib"));
        }
        if self.peer == Peer::Intel {
            command
                .env("I_MPI_ROOT", &self.prefix)
                .env("FI_PROVIDER_PATH", self.prefix.join("lib"));
        }
        command
    }

    fn compile(&self, program: &Path) -> Result<()> {
        let source = program.with_extension("c");
        fs::write(&source, include_str!("../ranks/mpi.c"))?;
        let mut mpicc = self.command("mpicc");
        mpicc.envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]);
        let output = mpicc.arg("-O3").arg(source).arg("-o").arg(program).output();
        let output = output.with_context(|| format!("cannot run {:?}", mpicc.get_program()))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "its rank did not compile: {}", complaint.trim());
        Ok(())
    }

    /// Binds ranks or has them yield, keeps to `lo`, and forces TCP if that is asked for.
    fn configure(&self, mpiexec: &mut Command, setting: &Setting) {
        let (tcp, yielding) = (setting.transport == Transport::Tcp, setting.oversubscribed);
        let mut variables = vec![("UCX_NET_DEVICES", "lo"), ("FI_TCP_IFACE", "lo")];
        if tcp {
            variables.push(("UCX_TLS", "tcp,self"));
        }
        let binding = if yielding { "none" } else { "hwthread" };
        match self.peer {
            Peer::Openmpi | Peer::Ucc => {
                mpiexec.args(["--allow-run-as-root", "--use-hwthread-cpus", "--bind-to", binding]);
                variables.extend([
                    ("OMPI_MCA_btl_tcp_if_include", "lo"),
                    ("OMPI_MCA_oob_tcp_if_include", "lo"),
                    ("PRTE_MCA_prte_if_include", "lo"),
                ]);
                if yielding {
                    mpiexec.arg("--oversubscribe");
                    variables.push(("OMPI_MCA_mpi_yield_when_idle", "1"));
                }
                if tcp {
                    variables.extend([("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,tcp")]);
                }
                if self.peer == Peer::Ucc {
                    variables.push(("OMPI_MCA_coll_ucc_enable", "1"));
                    variables.push(("OMPI_MCA_coll_ucc_priority", "100"));
                }
            }
            Peer::Mpich => {
                mpiexec.args(["-launcher", "fork", "-iface", "lo", "-bind-to", binding]);
                if yielding {
                    variables.push(("MPIR_CVAR_POLLS_BEFORE_YIELD", "1"));
                    variables.push(("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1"));
                }
                if tcp {
                    variables.push(("MPIR_CVAR_NOLOCAL", "1"));
                }
            }
            Peer::Intel => {
                mpiexec.args(["-bootstrap", "fork", "-iface", "lo", "-localhost", "127.0.0.1"]);
                if yielding {
                    variables.extend([("I_MPI_PIN", "0"), ("I_MPI_SPIN_COUNT", "1")]);
                    variables.push(("I_MPI_THREAD_YIELD", "2"));
                }
                variables.push(("FI_PROVIDER", "tcp"));
                if tcp {
                    // Without the second, its collectives still go through shared memory.
                    variables.extend([("I_MPI_FABRICS", "ofi"), ("I_MPI_COLL_INTRANODE", "pt2pt")]);
                }
            }
        }
        mpiexec.envs(variables);
    }
}
