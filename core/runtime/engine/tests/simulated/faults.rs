//! The faults that a scenario can inject.

use std::{io::IoSlice, time::Duration};

use fastrand::Rng;

use crate::{
    network::{Health, Rail, SimWorld},
    rank::SimulatedRank,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SimFault {
    /// One connection breaks. Each end may or may not be told.
    Break,
    /// One rank's rail on the first network stops for good.
    CutRail,
    /// All its rails on that network do.
    CutNetwork,
    /// A rank is stopped for some seconds.
    Stop,
    /// Somebody connects to a listener, and sends junk, hangs up or idles.
    Intruder,
    /// A bit changes on its way; only with checksums on.
    Flip,
    /// All of a rank's rails on every network stop.
    Isolate,
    Kill,
}

impl SimFault {
    pub(crate) fn draw(rng: &mut Rng, checksum: bool) -> Self {
        match rng.usize(..40) {
            0..18 => Self::Break,
            18..23 => Self::CutRail,
            23..26 => Self::CutNetwork,
            26..30 => Self::Stop,
            30..34 => Self::Intruder,
            34..37 if checksum => Self::Flip,
            34..37 => Self::Break,
            37 => Self::Isolate,
            _ => Self::Kill,
        }
    }

    /// Whether it may end the job.
    pub(crate) fn is_fatal(self) -> bool {
        matches!(self, Self::Flip | Self::Isolate | Self::Kill)
    }

    /// Makes it happen to a `victim`, or else to anything. False if nothing is there for it yet.
    pub(crate) fn inject(
        self,
        world: &mut SimWorld,
        rank: usize,
        victim: &mut SimulatedRank,
    ) -> bool {
        let mut rng = world.rng.fork();
        let mut health = || if rng.bool() { Health::Reset } else { Health::Silent };
        let signs = [health(), health()];
        let rail = rng.usize(..3);
        let cut = |world: &mut SimWorld, is_cut: &dyn Fn(Rail) -> bool| {
            let rails = (0..2).flat_map(|net| (0..3).map(move |rail| (net, rail)));
            world
                .cuts
                .extend(rails.filter(|&rail| is_cut(rail)).map(|rail| ((rank, rail), signs[0])));
            for pipe in world.pipes.iter_mut().filter(|pipe| is_cut(pipe.rail)) {
                if let Some(side) = pipe.ends.iter().position(|end| end.rank == Some(rank)) {
                    (pipe.ends[side].health, pipe.ends[1 - side].health) = signs.into();
                }
            }
        };
        match self {
            Self::Break => {
                let open = world.pipes.iter_mut().filter(|p| p.ends.iter().all(|end| end.is_open));
                let Some(pipe) = rng.choice(open.collect::<Vec<_>>()) else { return false };
                [pipe.ends[0].health, pipe.ends[1].health] = signs;
            }
            Self::CutRail => cut(world, &|found| found == (0, rail)),
            Self::CutNetwork => cut(world, &|found| found.0 == 0),
            Self::Isolate | Self::Kill => cut(world, &|_| true),
            Self::Stop => victim.stopped_until = world.now + Duration::from_secs(rng.u64(1..30)),
            Self::Intruder => {
                let listeners = world.listeners.iter().map(|(&number, found)| (number, found.1));
                let Some((listener, rail)) = rng.choice(listeners) else { return false };
                for _ in 0..rng.usize(1..8) {
                    let pipe = world.connect(None, rail, listener);
                    let junk = [&32_usize.to_le_bytes()[..], &[7; 40]].concat();
                    let junk = &junk[rng.usize(..2)..rng.usize(1..=48)];
                    let _ = world.write(pipe, 0, &[IoSlice::new(junk)]);
                    world.pipes[pipe].ends[0].is_open = rng.bool();
                }
            }
            Self::Flip => {
                let ends = world.pipes.iter_mut().flat_map(|pipe| &mut pipe.ends);
                let pieces = ends.filter(|end| end.is_open).flat_map(|end| &mut end.coming);
                let Some((_, bytes)) = rng.choice(pieces.collect::<Vec<_>>()) else { return false };
                let at = rng.usize(..bytes.len());
                bytes[at] ^= 1 << rng.usize(..8);
            }
        }
        true
    }
}
