//! Large jobs start and reduce under `ulimit -n 1024`, within the descriptors and memory that the
//! manual states. Each prints what its ranks used.

use std::{fs, time::Instant};

use cluster::{Cluster, ipv4};
use common::{assert_all_passed, is_rank};
use oxccl::{Max, Sum};
use oxccl_harness::{cluster, common};

/// This process's descriptors, and its KiB of memory, with shared pages split among their users.
fn usage() -> [f64; 2] {
    let rollup = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let field = |name: &str| -> f64 {
        let line = rollup.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    };
    [
        fs::read_dir("/proc/self/fd").unwrap().count() as f64,
        field("Pss_Anon:") + field("Pss_Shmem:"),
    ]
}

fn rank() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    assert_eq!(limit.maximum, Some(1024));
    let input = Vec::from_iter(0..1 << 18);
    let mut output = vec![1_u32; 1 << 18];
    let before = usage();
    let start = Instant::now();
    let world =
        common::config().set("TIMEOUT", "300").set("ALGO", "alltoall:pairwise").init().unwrap();
    let mut figures = vec![start.elapsed().as_secs_f64()];
    let mut note_usage = || {
        let now = usage();
        figures.extend([now[0] - before[0], (now[1] - before[1]) / 1024.0]);
    };

    let me = world.rank() as u32;
    let size = world.size() as u32;
    for count in [2, 1 << 18] {
        world.all_reduce(&input[..count], &mut output[..count], Sum).unwrap();
        assert!(output[..count].iter().zip(&input).all(|(sum, each)| *sum == each * size));
        note_usage();
        // A rank that ran ahead would link to others before they have looked.
        world.all_reduce_in_place(&mut [0_u32; 2], Sum).unwrap();
    }
    let blocks = Vec::from_iter((0..size << 8).map(|at| me * size + (at >> 8)));
    world.all_to_all(&blocks, &mut output[..blocks.len()]).unwrap();
    assert!((0..size << 8).all(|at| output[at as usize] == (at >> 8) * size + me));
    assert_eq!(world.links().len(), world.size() - 1);
    note_usage();

    world.all_reduce_in_place(&mut figures, Max).unwrap();
    let [seconds, f0, m0, f1, m1, f2, m2] = figures[..] else { unreachable!() };
    println!(
        "{size} ranks started in {seconds:.2} s. Descriptors and MiB of a rank, at most: {f0} and \
         {m0:.1} after an all-reduce of 8 B, {f1} and {m1:.1} after one of 1 MiB, \
         {f2} and {m2:.1} once linked to every other"
    );

    // A peer costs one descriptor on this host and three over TCP, and while ranks link each may
    // have a control connection too. The rest are the overlay's, and the rank's own.
    let peers = f64::from(size - 1);
    let each = if world.links()[0].plugin == "shm" { 2.0 } else { 4.0 };
    let most = 24.0 + each * peers;
    assert!([f0, f1, f2].iter().all(|&descriptors| descriptors <= most), "over {most} descriptors");
    // Under 64 KiB for each peer, besides the buffers that a 1 MiB call touches.
    let most = 4.0 + peers / 16.0;
    assert!([m0, m1, m2].iter().all(|&mebibytes| mebibytes <= most), "over {most} MiB");
}

/// Runs `size` ranks, each behind the words that `enter` gives, and prints rank 0's figures.
fn launch(size: usize, master: &str, enter: impl Fn(usize) -> Vec<String>) {
    let limited = ["prlimit", "--nofile=1024"].map(String::from);
    let mut ranks = common::ranks(size, |rank| [&enter(rank)[..], &limited].concat());
    ranks.iter_mut().for_each(|rank| _ = rank.env("MASTER_ADDR", master));
    let outputs = common::outputs(ranks);
    assert_all_passed(&outputs);
    let text = String::from_utf8_lossy(&outputs[0].stdout);
    println!("\n{}", text.lines().find(|line| line.contains("ranks started")).unwrap());
}

#[test]
fn processes_on_one_host() {
    if is_rank() {
        return rank();
    }
    [8, 32, 128].into_iter().for_each(|size| launch(size, "127.0.0.1", |_| Vec::new()));
}

#[test]
fn a_host_for_each_rank() {
    if is_rank() {
        return rank();
    }
    let names = Vec::from_iter((0..32).map(|host| format!("host{host}")));
    let cluster = Cluster::new(&Vec::from_iter(names.iter().map(String::as_str)), ipv4);
    [8, 32].into_iter().for_each(|size| launch(size, "192.0.2.1", |rank| cluster.enter(rank)));
}
