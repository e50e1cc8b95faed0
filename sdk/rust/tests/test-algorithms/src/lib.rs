//! Algorithms from outside, for tests. The setting `TEST_ALGORITHM` names the one that the plugin
//! has. Each claims to cost nothing, so that it runs whenever it is allowed to.

use oxccl_sdk::{Algorithm, Builder, Call, Collective, Error, Facts, Host, Plugin, Result, Source};

oxccl_sdk::plugin!(Plugin::new(name()).algorithms(start));

/// With `TEST_OLD_ALGORITHMS` in the environment, it poses as an old build of oxccl's own.
fn name() -> &'static str {
    if std::env::var_os("TEST_OLD_ALGORITHMS").is_some() { "algorithms" } else { "test-algorithms" }
}

#[derive(Clone, Copy)]
struct Free {
    name: &'static str,
    collective: Collective,
    plan: fn(&mut Builder<'_>),
}

const ALL: [Free; 11] = [
    Free { name: "sound", collective: Collective::ALL_REDUCE, plan: through_rank_0 },
    Free { name: "uneven", collective: Collective::GATHER_V, plan: |plan| gather(plan, 0) },
    // Right on hosts, but it deadlocks on devices.
    Free { name: "unordered", collective: Collective::ALL_REDUCE, plan: reduce_before_sending },
    // Right only if rank 1 is on a device, and so has a pipe from rank 0.
    Free { name: "buffering", collective: Collective::BROADCAST, plan: fill_a_pipe },
    // The rest are wrong.
    Free { name: "shuffling", collective: Collective::GATHER_V, plan: |plan| gather(plan, 1) },
    Free {
        name: "idle",
        collective: Collective::ALL_REDUCE,
        plan: |plan| plan.copy(plan.input(), plan.output()),
    },
    Free { name: "panicking", collective: Collective::ALL_REDUCE, plan: |_| panic!("no plan") },
    Free { name: "clobbering", collective: Collective::ALL_REDUCE, plan: clobber_in_place },
    Free { name: "rounding", collective: Collective::ALL_REDUCE, plan: round_at_each_hop },
    // The receiver takes the second half's round 0 for the first half's round 1.
    Free { name: "late", collective: Collective::BROADCAST, plan: |plan| halves(plan, [1, 2]) },
    // Every message comes in the round that is expected, but for the other half.
    Free { name: "swapped", collective: Collective::BROADCAST, plan: |plan| halves(plan, [1, 0]) },
];

fn start(host: &Host) -> Result<Vec<Box<dyn Algorithm>>> {
    let name = host.setting("TEST_ALGORITHM").unwrap_or_default();
    let found = ALL.into_iter().find(|algorithm| algorithm.name == name);
    Ok(vec![Box::new(found.ok_or_else(|| Error::new("TEST_ALGORITHM names none"))?)])
}

impl Algorithm for Free {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cost(&self, call: &Call<'_>, _: &Facts<'_>) -> Option<f64> {
        // Binding a communicator to devices makes small broadcasts, which must work.
        let is_spared = call.collective == Collective::BROADCAST && call.count < 1024;
        (call.collective == self.collective && !is_spared).then_some(0.0)
    }

    // Only `sound` does keep the order.
    fn keeps_order(&self, _: &Call<'_>, _: &Facts<'_>) -> bool {
        true
    }

    fn plan(&self, plan: &mut Builder<'_>) {
        (self.plan)(plan);
    }
}

fn through_rank_0(plan: &mut Builder<'_>) {
    let (input, output, peers) = (plan.input(), plan.output(), 1..plan.size());
    plan.pipeline(plan.size());
    if plan.rank() != 0 {
        plan.send(input, 0);
        return plan.receive(0, output);
    }
    plan.finish([input.into()].into_iter().chain(peers.clone().map(Source::peer)), output);
    peers.for_each(|peer| plan.send(output, peer));
}

/// Each rank lists the reduction of all inputs before the sends that its peers' reductions need.
fn reduce_before_sending(plan: &mut Builder<'_>) {
    let (rank, size) = (plan.rank(), plan.size());
    plan.pipeline(size + 1);
    let own = plan.scratch(plan.input().len());
    plan.copy(plan.input(), own);
    let source = |peer| if peer == rank { own.into() } else { Source::peer(peer) };
    plan.finish((0..size).map(source), plan.output());
    (0..size).filter(|&peer| peer != rank).for_each(|peer| plan.send(own, peer));
}

/// A broadcast from rank 0 among three, in which rank 1 receives nothing before rank 0 has completed
/// eight sends to it. Rank 0 sends all from one span of scratch, and last of all to rank 2, for
/// whose signal rank 1 waits.
fn fill_a_pipe(plan: &mut Builder<'_>) {
    const PARTS: usize = 8;
    let (input, output) = (plan.input(), plan.output());
    let (scratch, signal) = (plan.scratch(output.len()), plan.scratch(0));
    match plan.rank() {
        0 => {
            let parts = (0..PARTS).map(|part| (input.part(part, PARTS), 1));
            for (part, peer) in parts.chain([(input, 2)]) {
                plan.copy(part, scratch.slice(0..part.len()));
                plan.send(scratch.slice(0..part.len()), peer);
            }
            plan.copy(input, output);
        }
        1 => {
            plan.receive(2, signal);
            plan.fence();
            (0..PARTS).for_each(|part| plan.receive(0, output.part(part, PARTS)));
        }
        _ => {
            plan.receive(0, output);
            plan.fence();
            plan.send(signal, 1);
        }
    }
}

/// Right, except that the last rank doubles its input if it calls in place.
fn clobber_in_place(plan: &mut Builder<'_>) {
    if plan.rank() + 1 < plan.size() {
        return through_rank_0(plan);
    }
    plan.pipeline(plan.size());
    if plan.call().in_place {
        plan.reduce([plan.input().into(), plan.input().into()], plan.output());
    }
    plan.send(plan.input(), 0);
    plan.receive(0, plan.output());
}

/// A chain from the last rank to rank 0, whose partial results have the call's own type.
fn round_at_each_hop(plan: &mut Builder<'_>) {
    let (rank, size, input, output) = (plan.rank(), plan.size(), plan.input(), plan.output());
    let sources = [input.into(), Source::peer(rank + 1)];
    if rank == 0 {
        plan.finish(sources, output);
        return (1..size).for_each(|peer| plan.send(output, peer));
    }
    let mut partial = input;
    if rank + 1 < size {
        partial = plan.scratch(input.len());
        plan.reduce(sources, partial);
    }
    plan.send(partial, rank - 1);
    plan.receive(0, output);
}

/// The root takes each block from the rank `shift` places on.
fn gather(plan: &mut Builder<'_>, shift: usize) {
    let (root, size) = (plan.call().root, plan.size());
    if plan.rank() != root {
        return plan.send(plan.input(), root);
    }
    plan.copy(plan.input(), plan.output_block(root));
    let mut senders: Vec<usize> = (0..size).filter(|&rank| rank != root).collect();
    let owners = senders.clone();
    senders.rotate_left(shift);
    for (sender, owner) in senders.into_iter().zip(owners) {
        plan.receive(sender, plan.output_block(owner));
    }
}

/// A pipelined broadcast in two halves, which the root sends with no lag and the others receive
/// with these `lags`.
fn halves(plan: &mut Builder<'_>, lags: [usize; 2]) {
    let (root, size) = (plan.call().root, plan.size());
    plan.pipeline(0);
    for (half, lag) in lags.into_iter().enumerate() {
        if plan.rank() == root {
            let input = plan.input().part(half, 2);
            (0..size).filter(|&peer| peer != root).for_each(|peer| plan.send(input, peer));
            plan.copy(input, plan.output().part(half, 2));
        } else {
            plan.lag(lag);
            plan.receive(root, plan.output().part(half, 2));
        }
    }
}
