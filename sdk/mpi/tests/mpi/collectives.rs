//! Sound programs get the right results.

use oxccl_harness::site::{ADDRESSES, TestSite};

use crate::{
    job::{Job, interposed},
    libraries::{Mpi, Mpi::*, NEWEST},
};

const MOVING: &str =
    "Barrier Bcast Gather Gatherv Scatter Scatterv Allgather Allgatherv Alltoall Alltoallv";
const REDUCING: &str = "Allreduce Reduce Scan Exscan Reduce_scatter Reduce_scatter_block";

#[test]
fn data_moves_between_any_layouts() {
    let site = TestSite::new();
    for mpi in Mpi::all() {
        Job::new(
            &site,
            mpi,
            3,
            "moving",
            "every_form matching_types aliased_buffers read_only_input",
        )
        .succeeds()
        .took(MOVING);
    }
    Job::new(&site, Mpich5, 7, "moving", "every_form").succeeds().took(MOVING);
}

#[test]
fn large_count_forms_are_taken_or_passed_even_if_the_library_lacks_them() {
    let site = TestSite::new();
    for mpi in Mpi::all() {
        let output = Job::new(&site, mpi, 2, "moving", "large_count_forms").succeeds();
        assert_eq!([output.calls("Allreduce"), output.calls("Gatherv")], [[1, 1]; 2], "{mpi:?}");
    }
    let disabled = Job::new(&site, OpenMpi5, 3, "moving", "large_count_forms");
    assert_eq!(disabled.with("OXCCL_MPI_DISABLE", "1").succeeds().calls("Gatherv"), [0, 2]);
}

#[test]
#[ignore = "needs 10 GiB of memory"]
fn an_item_of_more_than_2_gib_moves() {
    let site = TestSite::new();
    for mpi in NEWEST {
        Job::new(&site, mpi, 2, "moving", "huge_item").succeeds().took("Bcast");
    }
}

#[test]
fn every_operator_reduces() {
    let site = TestSite::new();
    for mpi in Mpi::all() {
        Job::new(&site, mpi, 3, "reducing", "predefined user_operators").succeeds().took(REDUCING);
    }
    Job::new(&site, OpenMpi5, 6, "reducing", "user_operators").succeeds().took(REDUCING);
}

#[test]
fn large_items_of_a_user_operator_are_taken_only_for_reproducible_bits() {
    let site = TestSite::new();
    let job = || Job::new(&site, Mpich5, 3, "reducing", "large_items");
    assert_eq!(job().succeeds().calls("Allreduce"), [0, 2]);
    job().with("OXCCL_REPRODUCIBLE", "1").succeeds().took(REDUCING);
}

#[test]
fn reproducible_sums_have_the_documented_bits_under_every_library() {
    let site = TestSite::new();
    for mpi in Mpi::all() {
        let job = Job::new(&site, mpi, 5, "reducing", "reproducible_sums");
        job.with("OXCCL_REPRODUCIBLE", "1").succeeds().took("Allreduce Scan");
    }
}

#[test]
fn fortran_programs_run_through_each_interface() {
    let site = TestSite::new();
    // gfortran can read only those modules that a compiler of its own generation built.
    let all = ["MPIF_H", "USE_MPI", "USE_MPI_F08"];
    let interfaces = |mpi| match mpi {
        OpenMpi4 | Mpich4 => &all[..],
        OpenMpi5 | Mpich5 | Intel => &all[..1],
        StandardAbi => &[],
    };
    for mpi in Mpi::all() {
        for interface in interfaces(mpi) {
            let program =
                mpi.build("fortran.F90", &format!("-D{interface} -fallow-argument-mismatch"));
            let job = Job::launch(&site, Some(0), mpi, &interposed(3, &program));
            job.succeeds().took("Barrier Allreduce Scan Bcast Allgatherv");
        }
    }
}

#[test]
fn a_fortran_rank_meets_a_c_rank() {
    let site = TestSite::new();
    for mpi in [OpenMpi4, Mpich4] {
        let fortran = mpi.build("fortran.F90", "-DUSE_MPI_F08 -fallow-argument-mismatch");
        let programs = [fortran, mpi.build("communicators.c", "")];
        let ranks = programs.map(|program| interposed(1, &format!("{program} one_barrier")));
        Job::launch(&site, Some(0), mpi, &ranks.join(" : ")).succeeds().took("Barrier");
    }
}

#[test]
fn the_library_progresses_while_a_rank_waits() {
    let site = TestSite::new();
    for mpi in Mpi::all() {
        let cases = "pending_send pending_send_among_quick_calls window_lock";
        Job::new(&site, mpi, 2, "progress", cases).succeeds().took("Barrier Bcast");
    }
}

#[test]
fn intra_communicators_are_taken_however_they_were_made() {
    let site = TestSite::new();
    for mpi in Mpi::all() {
        let output = Job::new(&site, mpi, 2, "communicators", "constructors").succeeds();
        assert_eq!(
            [output.calls("Allreduce"), output.calls("Barrier")],
            [[9, 0], [0, 1]],
            "{mpi:?}"
        );
        let cases = "float_traps independence file_io callbacks";
        Job::new(&site, mpi, 2, "communicators", cases).succeeds().took("Bcast");
    }
}

#[test]
fn communicators_are_made_and_freed_in_bulk_and_by_threads() {
    let site = TestSite::new();
    for mpi in NEWEST {
        Job::new(&site, mpi, 3, "communicators", "threads many early_root")
            .succeeds()
            .took("Allreduce Bcast");
    }
}

#[test]
fn a_job_spans_hosts() {
    let site = TestSite::new();
    let shell = site.remote_shell();
    let [first, second] = ADDRESSES;
    for mpi in NEWEST {
        let hosts = match mpi.is_open_mpi() {
            true => format!(
                "--prtemca plm_ssh_agent {shell} -x OXCCL_MPI_REPORT -H {first}:2,{second}:1"
            ),
            false => format!(
                "-launcher rsh -launcher-exec {shell} -iface switch -hosts {first},{second}"
            ),
        };
        for (name, cases, taken) in [
            ("moving.c", "every_form", MOVING),
            ("reducing.c", "user_operators", REDUCING),
            ("communicators.c", "independence many early_root", "Bcast"),
        ] {
            let ranks = interposed(3, &format!("{} {cases}", mpi.build(name, "")));
            Job::launch(&site, None, mpi, &format!("{hosts} {ranks}"))
                .with("UCX_TLS", "tcp,self")
                .succeeds()
                .took(taken);
        }
    }
}
