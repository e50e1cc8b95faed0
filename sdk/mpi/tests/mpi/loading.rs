//! The interposer among the other objects of a process.

use std::{fs, process::Command};

use oxccl_harness::site::{TestSite, outcome};

use crate::{
    job::{Job, Output, interposed, oxccl},
    libraries::{Mpi, NEWEST, assert_succeeds, program},
};

/// Compiles C `source` with no MPI library, and returns the path of the result.
fn compile(site: &TestSite, source: &str, name: &str, flags: &[&str]) -> String {
    let (source, result) = (site.write("source.c", source), site.directory().join(name));
    assert_succeeds(Command::new("cc").arg(source).args(flags).arg("-o").arg(&result));
    result.to_str().unwrap().into()
}

#[test]
fn a_library_that_is_loaded_late_with_local_scope_is_found() {
    let site = TestSite::new();
    let loader =
        compile(&site, &fs::read_to_string(program("loader.c")).unwrap(), "loader", &["-ldl"]);
    for mpi in NEWEST {
        let module = mpi.build("communicators.c", "-shared -fPIC");
        let ranks = interposed(2, &format!("{loader} {module} constructors"));
        Job::launch(&site, Some(0), mpi, &ranks).succeeds().took("Allreduce");
    }
}

#[test]
fn a_profiling_tool_sees_the_calls_that_are_taken() {
    let site = TestSite::new();
    let mpi = Mpi::Mpich5;
    let tool = mpi.build("profiler.c", "-shared -fPIC");
    let interposer = oxccl().with_file_name("liboxccl_mpi.so").display().to_string();
    let program = mpi.build("communicators.c", "");
    for preloads in [format!("{tool}:{interposer}"), format!("{interposer}:{tool}")] {
        let ranks = format!("-n 2 env LD_PRELOAD={preloads} {program} one_sum");
        let output = Job::launch(&site, Some(0), mpi, &ranks).succeeds();
        assert_eq!(output.calls("Allreduce"), [1, 0]);
        assert_eq!(output.0.matches("profiled MPI_Allreduce").count(), 2);
    }
}

#[test]
fn a_gpu_driver_on_one_rank_makes_all_ranks_pass_their_calls() {
    let site = TestSite::new();
    let mpi = Mpi::Mpich5;
    let driver = compile(&site, "", "driver.so", &["-shared", "-Wl,-soname,libamdhip64.so.7"]);
    let program = format!("{} one_sum", mpi.build("communicators.c", ""));
    let ranks = format!(
        "{} : -n 1 env LD_PRELOAD={driver} {} mpi {program}",
        interposed(1, &program),
        oxccl().display()
    );
    let job = || Job::launch(&site, Some(0), mpi, &ranks);
    assert_eq!(job().succeeds().says("set OXCCL_MPI_HOST_MEMORY=1").calls("Allreduce"), [0, 1]);
    assert_eq!(job().with("OXCCL_MPI_HOST_MEMORY", "1").succeeds().calls("Allreduce"), [1, 0]);
}

#[test]
fn nothing_is_printed_unasked() {
    let site = TestSite::new();
    let job = Job::new(&site, Mpi::Mpich5, 2, "communicators", "one_sum");
    assert_eq!(job.with("OXCCL_MPI_REPORT", "0").succeeds().0, "under Mpich5:\n");
}

#[test]
fn a_serial_stand_in_for_mpi_still_gets_its_calls() {
    let site = TestSite::new();
    let stand_in = "int MPI_Init() { return 3; } int MPI_Barrier() { return 4; }";
    let stand_in = compile(&site, stand_in, "serial.so", &["-shared", "-fPIC"]);
    let main = "int MPI_Init(), MPI_Barrier(); int main() { return MPI_Init() * MPI_Barrier(); }";
    let main = compile(&site, main, "main", &[&stand_in]);
    assert_eq!(Command::new(oxccl()).args(["mpi", &main]).status().unwrap().code(), Some(12));
}

#[test]
fn the_command_passes_on_its_arguments_and_explains_its_failures() {
    let run = |command: &mut Command| Output(outcome([command]).1);
    let words = ["mpi", "printf", "[%s]", "--help", "a b", "--", "$HOME"];
    assert_eq!(run(Command::new(oxccl()).args(words)).0, "[--help][a b][--][$HOME]");
    run(Command::new(oxccl()).args(["mpi", "no-such-program"])).says("cannot run no-such-program");

    let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let prefix = home.path().join("my tools");
    ["bin", "lib"].iter().for_each(|name| fs::create_dir_all(prefix.join(name)).unwrap());
    fs::hard_link(oxccl(), prefix.join("bin/oxccl")).unwrap();
    let mut moved = Command::new(prefix.join("bin/oxccl"));
    run(moved.args(["mpi", "true"])).says("lib/liboxccl_mpi.so is missing");
    fs::write(prefix.join("lib/liboxccl_mpi.so"), "").unwrap();
    run(&mut moved).says("LD_PRELOAD splits a path at each space");
}
