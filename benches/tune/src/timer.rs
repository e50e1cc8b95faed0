//! Times one call with a given algorithm, protocol and chunk size.

use std::time::Instant;

use oxccl::{Communicator, Max, Result, Sum};
use oxccl_abi::{Call, Collective};
use oxccl_plan::Layout;
use oxccl_select::Choice;

/// From this size up, the input is rewritten before each call. An input that stays in the peer's
/// cache would make shared memory look faster than it is.
pub(crate) const REWRITE_FROM: usize = 32 << 10;

/// Allocates a buffer of `len` elements, all 1.
pub(crate) fn buffer<T: Clone + From<u8>>(world: &Communicator, len: usize) -> Result<Vec<T>> {
    oxccl_os::try_filled(T::from(1), len).map_err(|limit| {
        world.fail_exhausted(
            &format!("allocate {} bytes to measure with", len * size_of::<T>()),
            limit,
        )
    })
}

pub(crate) struct CallTimer<'a> {
    world: &'a Communicator,
    call: Call<'static>,
    input: Vec<f32>,
    output: Vec<f32>,
}

impl<'a> CallTimer<'a> {
    pub(crate) fn new(world: &'a Communicator, call: Call<'static>) -> Result<Self> {
        // As the root, a rank has its largest buffers. In an exscan, rank 0 alone has no output.
        let rank = if call.collective.is_scan() { world.rank() } else { call.root };
        let layout = Layout::new(&call, rank, world.size());
        let input = buffer(world, layout.input_len())?;
        let output = buffer(world, layout.output_len())?;
        Ok(Self { world, call, input, output })
    }

    /// How many ranks take turns as the root.
    pub(crate) fn roots(&self) -> usize {
        if self.call.collective.is_rooted() { self.world.size().min(4) } else { 1 }
    }

    /// Returns the seconds per call over `calls` calls. Each timed batch counts on its slowest
    /// rank.
    pub(crate) fn turn(&mut self, choice: &Choice, calls: usize) -> Result<f64> {
        let world = self.world;
        let roots = self.roots();
        world.force_choice(Some((self.call.collective, choice.clone())));
        let is_small = self.call.bytes(world.size()) < REWRITE_FROM;
        // Connect the links and build the plans first, unless the calls are so long that the setup
        // time does not matter.
        if is_small || calls > roots.max(2) {
            (0..roots).try_for_each(|root| self.call(root))?;
        }
        let batch = if is_small { calls } else { 1 };
        let mut spans = Vec::new();
        for first in (0..calls).step_by(batch) {
            self.input.fill(first as f32);
            world.barrier()?;
            let start = Instant::now();
            (first..first + batch).try_for_each(|call| self.call(call % roots))?;
            spans.push(start.elapsed().as_secs_f64());
            // A rank that is done would fill its input on a core that a slower one needs.
            world.barrier()?;
        }
        world.force_choice(None);
        world.all_reduce_in_place(&mut spans, Max)?;
        Ok(spans.iter().sum::<f64>() / calls as f64)
    }

    fn call(&mut self, root: usize) -> Result<()> {
        let world = self.world;
        let input = &self.input[..];
        let output = &mut self.output[..];
        match self.call.collective {
            Collective::ALL_REDUCE => world.all_reduce(input, output, Sum),
            Collective::REDUCE => world.reduce(input, output, Sum, root),
            Collective::BROADCAST => world.broadcast_in_place(&mut self.input, root),
            Collective::ALL_GATHER => world.all_gather(input, output),
            Collective::REDUCE_SCATTER => world.reduce_scatter(input, output, Sum),
            Collective::GATHER => world.gather(input, output, root),
            Collective::SCATTER => world.scatter(input, output, root),
            Collective::ALL_TO_ALL => world.all_to_all(input, output),
            Collective::SCAN => world.scan(input, output, Sum),
            Collective::EXSCAN => world.exscan(input, output, Sum),
            _ => world.barrier(),
        }
    }
}
