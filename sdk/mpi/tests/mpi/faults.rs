//! Mistakes and late ranks are named.

use std::{
    io::{BufRead, BufReader, Read},
    process::Stdio,
};

use oxccl_harness::site::{TestSite, outcome};

use crate::{
    job::{Job, Output, interposed, oxccl},
    libraries::{Mpi, NEWEST},
};

/// The calls of ranks 0 and 1 in the mistakes of `faults.c`.
const MISMATCHES: [[&str; 2]; 8] = [
    ["MPI_Allreduce(MPI_INT, count 1, MPI_SUM)", "MPI_Barrier"],
    ["MPI_Allreduce(MPI_INT, count 3, MPI_SUM)", "MPI_Allreduce(MPI_INT, count 4, MPI_SUM)"],
    ["MPI_Allreduce(MPI_INT, count 1, MPI_SUM)", "MPI_Allreduce(MPI_FLOAT, count 1, MPI_SUM)"],
    [
        "MPI_Allreduce(MPI_2INT, count 1, MPI_MAXLOC)",
        "MPI_Allreduce(MPI_2INT, count 1, MPI_MINLOC)",
    ],
    ["MPI_Bcast(MPI_INT, count 1, root 1)", "MPI_Bcast(MPI_INT, count 1, root 0)"],
    ["MPI_Allgather(MPI_INT, count 2)", "MPI_Allgather(MPI_FLOAT, count 2)"],
    [
        "MPI_Allreduce(MPI_INT, count 1, a non-commutative user operator)",
        "MPI_Allreduce(MPI_INT, count 1, a commutative user operator)",
    ],
    ["MPI_Bcast(MPI_DOUBLE, count 1, root 0)", "MPI_Bcast(MPI_INT, count 2, root 0)"],
];

fn difference([first, second]: [&str; 2]) -> String {
    format!("rank 0 on node01 called {first}, and rank 1 on node01 called {second}\n")
}

#[test]
fn a_mismatch_is_named_and_goes_to_the_error_handler() {
    let site = TestSite::new();
    for mpi in Mpi::all() {
        let output = Job::new(&site, mpi, 2, "faults", "mismatches").succeeds();
        for calls in MISMATCHES {
            output.says(&difference(calls));
        }
        if mpi != Mpi::Mpich4 {
            output.says("error string: call 1 differs between ranks: rank 0");
        }
        output.says("rank 0 on node01 sends 1 elements, and rank 1 on node01 expects 2");
        output.says(
            "rank 1 on node01 called MPI_Alltoall to send itself 1 MPI_INT, but to receive 2",
        );
    }
}

#[test]
fn the_default_handler_ends_the_job_after_the_mismatch_is_printed() {
    let site = TestSite::new();
    for mpi in NEWEST {
        let output = Job::new(&site, mpi, 2, "faults", "fatal_mismatch").fails();
        output.says("oxccl: MPI_Allreduce failed on MPI_COMM_WORLD: call 1 differs");
        assert!(!output.says(&difference(MISMATCHES[1])).0.contains("survived"));
    }
}

#[test]
fn a_program_goes_on_after_mismatches_in_a_row_and_never_hangs_after_one() {
    let site = TestSite::new();
    for mpi in NEWEST {
        Job::new(&site, mpi, 3, "faults", "repeated_mismatches").succeeds().took("Alltoall");
    }
    Job::new(&site, Mpi::OpenMpi5, 2, "faults", "unnoticed_by_the_root").succeeds().took("Bcast");
}

#[test]
fn a_mismatch_that_no_call_notices_is_named_at_the_end() {
    let site = TestSite::new();
    for mpi in NEWEST {
        Job::new(&site, mpi, 2, "faults", "two_roots_at_the_end").fails().says(
            "rank 0 last made call 2, MPI_Bcast with root 0, and rank 1 last made call 2, \
             MPI_Bcast with root 1",
        );
    }
}

#[test]
fn a_broadcast_that_only_its_root_made_does_not_reach_a_later_communicator() {
    let site = TestSite::new();
    let output = Job::new(&site, Mpi::Mpich5, 2, "communicators", "abandoned_broadcast").fails();
    output.says("MPI_Bcast with root 0, and rank 1 made no call").says("round 2 gave 2");
}

#[test]
fn a_mismatch_between_a_call_that_is_taken_and_one_that_is_passed_is_named() {
    let site = TestSite::new();
    Job::new(&site, Mpi::Mpich5, 2, "faults", "large_and_small_items").fails().says(&difference([
        "MPI_Allreduce(MPI_INT, count 10, a commutative user operator)",
        "MPI_Allreduce(MPI_INT in items of over 4 KiB, a commutative user operator)",
    ]));
}

#[test]
fn an_error_handler_may_throw() {
    let site = TestSite::new();
    for mpi in [Mpi::OpenMpi4, Mpi::Mpich4] {
        let ranks = interposed(2, &mpi.build("exceptions.cpp", ""));
        assert_eq!(Job::launch(&site, Some(0), mpi, &ranks).succeeds().calls("Allreduce"), [1, 0]);
    }
}

#[test]
fn the_library_reports_invalid_arguments() {
    let site = TestSite::new();
    for mpi in NEWEST {
        let output = Job::new(&site, mpi, 2, "faults", "invalid_arguments").succeeds();
        assert_eq!([output.calls("Bcast"), output.calls("Allreduce")], [[0, 3], [1, 2]]);
    }
}

#[test]
fn a_rank_that_finalises_without_making_a_call_is_named() {
    let site = TestSite::new();
    for mpi in NEWEST {
        let output = Job::new(&site, mpi, 2, "faults", "skipped_call").fails();
        output.says("oxccl: MPI_Barrier failed on MPI_COMM_WORLD: rank 1 on node01 has left");
    }
}

#[test]
fn a_late_rank_is_named_in_a_warning_and_by_the_status_command() {
    let site = TestSite::new();
    let mut job = Job::new(&site, Mpi::Mpich5, 2, "faults", "late_rank");
    let mut launcher = job.command.stderr(Stdio::piped()).spawn().unwrap();
    let mut errors = BufReader::new(launcher.stderr.take().unwrap());
    let mut lines = errors.by_ref().lines().map(Result::unwrap);
    let warning = Output(lines.find(|line| line.starts_with("oxccl: ")).unwrap());
    let status = outcome([&mut site.command(Some(0), &format!("{} status", oxccl().display()))]).1;

    site.write("go", "");
    let mut rest = String::new();
    errors.read_to_string(&mut rest).unwrap();
    assert!(launcher.wait().unwrap().success(), "{rest}");
    let call = "call 1, MPI_Allreduce(MPI_INT, count 1, MPI_SUM)";
    warning.says(&format!(
        "warning: rank 0 on node01 made no progress for 30s in {call}, waiting for rank 1"
    ));
    Output(status).says("Rank 1 on node01 holds up rank 0").says(call);
}

#[test]
fn only_a_timeout_that_the_user_sets_ends_a_wait() {
    let site = TestSite::new();
    let job = Job::new(&site, Mpi::OpenMpi5, 2, "faults", "late_rank");
    job.with("OXCCL_TIMEOUT", "5").fails().says("waiting for rank 1").says("raise OXCCL_TIMEOUT");
}

#[test]
fn a_bad_setting_on_one_rank_fails_mpi_init_on_all() {
    let site = TestSite::new();
    for mpi in NEWEST {
        let program = format!("{} one_sum", mpi.build("communicators.c", ""));
        for (setting, why) in [
            ("OXCCL_MPI_REPORT=maybe", "oxccl cannot start on rank 1: OXCCL_MPI_REPORT=\"maybe\""),
            ("OXCCL_REPRODUCIBLE=1", "OXCCL_REPRODUCIBLE"),
        ] {
            let second = interposed(1, &format!("env {setting} {program}"));
            let ranks = format!("{} : {second}", interposed(1, &program));
            Job::launch(&site, Some(0), mpi, &ranks).fails().says("MPI_Init failed").says(why);
        }
    }
}
