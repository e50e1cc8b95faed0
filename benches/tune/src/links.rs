//! Measures each kind of link that rank 0 has.

use std::time::Instant;

use oxccl::{Communicator, Result};
use oxccl_abi::LinkCost;
use oxccl_perf::median;
use oxccl_select::TuningTable;

use super::timer::buffer;

/// A table with the communicator's shape and links, the same on every rank.
pub(crate) fn measure(world: &Communicator) -> Result<TuningTable> {
    let planner = world.planner();
    let facts = planner.target().facts;
    let shape = (facts.size(), facts.host_count(), facts.shared_memory);
    let peer_where =
        |same_host: bool| (1..facts.size()).find(|&r| (facts.hosts()[r] == 0) == same_host);
    let near = peer_where(true);
    let far = peer_where(false);

    let cost = |peer: Option<usize>| peer.map(|peer| between(world, peer)).transpose();
    let near = cost(near)?;
    let network = cost(far)?;
    let (memory, loopback) = if shape.2 { (near, None) } else { (None, near) };
    Ok(TuningTable { memory, loopback, network, shape, winners: Vec::new() })
}

/// Measures the link between rank 0 and `peer`, while the other ranks wait.
fn between(world: &Communicator, peer: usize) -> Result<LinkCost> {
    const TRIPS: u32 = 200;
    const BYTES: usize = 256 << 10;
    const EXCHANGES: u32 = 16;
    let mut figures = [0.0; 2];
    if [0, peer].contains(&world.rank()) {
        let other = peer - world.rank();
        let typical = |times: u32, step: &mut dyn FnMut() -> Result<()>| {
            let sample = |_| {
                let start = Instant::now();
                (0..times).try_for_each(|_| step())?;
                Ok(start.elapsed().as_secs_f64() / f64::from(times))
            };
            let samples = (0..7).map(sample).collect::<Result<Vec<_>>>();
            samples.map(|samples| median(&samples).expect("there are seven"))
        };
        figures[0] = typical(TRIPS, &mut || match world.rank() {
            0 => world.send(&[0_u64], other, 0).and_then(|()| world.recv(&mut [0_u64], other, 0)),
            _ => world.recv(&mut [0_u64], other, 0).and_then(|()| world.send(&[0_u64], other, 0)),
        })?;
        let input = buffer::<u8>(world, BYTES)?;
        let mut output = buffer(world, BYTES)?;
        figures[1] =
            typical(EXCHANGES, &mut || world.send_recv(&input, other, &mut output, other, 0))?;
    }
    world.broadcast_in_place(&mut figures, 0)?;
    // A one-way trip is the latency plus an overhead at each end. A round trip cannot separate the
    // three, so each gets a third.
    let third = figures[0] / 6.0;
    Ok(LinkCost { latency: third, overhead: third, bandwidth: BYTES as f64 / figures[1] })
}
