//! Two teams of ranks each find their best trial, with an element and an operator of their own,
//! and rank 0 gathers the teams' reports as serde values.
//!
//! ```text
//! cargo build -p oxccl-examples
//! cargo run -- run --np 3 -- target/debug/custom
//! ```

use bytemuck::{Pod, Zeroable};
use oxccl::Custom;
use serde::{Deserialize, Serialize};

/// Any plain data can be an element.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Trial {
    loss: f32,
    rank: u32,
}

/// A serde value may have a different size on each rank.
#[derive(Serialize, Deserialize)]
struct Report {
    team: String,
    members: Vec<usize>,
    winner: u32,
    loss: f32,
}

fn main() -> oxccl::Result<()> {
    let world = oxccl::init()?;
    let rank = world.rank();
    let team = world.split(Some(rank as u32 % 2), 0)?.expect("every rank gives a color");

    // The left operand always comes from lower ranks, so the lowest rank wins a tie.
    let better = |a: Trial, b: Trial| if b.loss < a.loss { b } else { a };
    let mut best = [Trial { loss: 1.0 / (rank + 2) as f32, rank: rank as u32 }];
    team.all_reduce_in_place(&mut best, Custom::ordered(better))?;

    // Only a team's first rank gets the list of members, so only that rank has a report.
    let report = team.gather_values(&rank, 0)?.map(|members| Report {
        team: ["even", "odd"][rank % 2].into(),
        members,
        winner: best[0].rank,
        loss: best[0].loss,
    });
    let reports = world.gather_values(&report, 0)?.unwrap_or_default();
    for Report { team, members, winner, loss } in reports.into_iter().flatten() {
        println!("{team} ranks {members:?}: rank {winner} wins with a loss of {loss:.2}");
    }
    Ok(())
}
