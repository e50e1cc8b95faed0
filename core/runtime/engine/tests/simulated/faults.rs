//! The faults that a scenario can inject.

use std::{io::IoSlice, time::Duration};

use fastrand::Rng;

use crate::{
    network::{Health, SimWorld},
    rank::SimulatedRank,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SimFault {
    /// One connection breaks. Each end may or may not be told.
    Break,
    /// One rank's rail on the first network stops.
    CutRail,
    /// All its rails on that network do.
    CutNetwork,
    /// The first network works again.
    Repair,
    /// A rank is stopped for some seconds.
    Stop,
    /// Somebody connects to a listener, and sends junk, hangs up or idles.
    Intruder,
    /// A bit changes on its way; only with checksums or encryption on.
    Flip,
    /// Bytes on their way are repeated, or change places; only with encryption on.
    Replay,
    Reorder,
    /// All of a rank's rails on every network stop.
    Isolate,
    Kill,
}

impl SimFault {
    pub(crate) fn draw(rng: &mut Rng, detects_flips: bool) -> Self {
        match rng.usize(..40) {
            0..18 => Self::Break,
            18..23 => Self::CutRail,
            23..26 => Self::CutNetwork,
            26..30 => Self::Stop,
            30..34 => Self::Intruder,
            34..37 if detects_flips => Self::Flip,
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
        match self {
            Self::Break => {
                let open = world.pipes.iter_mut().filter(|p| p.ends.iter().all(|end| end.is_open));
                let Some(pipe) = rng.choice(open.collect::<Vec<_>>()) else { return false };
                [pipe.ends[0].health, pipe.ends[1].health] = signs;
            }
            Self::CutRail => world.cut(rank, &|found| found == (0, rail), signs),
            Self::CutNetwork => world.cut(rank, &|found| found.0 == 0, signs),
            Self::Isolate | Self::Kill => world.cut(rank, &|_| true, signs),
            Self::Repair if world.cuts.is_empty() => return false,
            Self::Repair => world.cuts.retain(|&(_, rail), _| rail.0 > 0),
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
            Self::Replay | Self::Reorder => {
                let ends = world.pipes.iter_mut().flat_map(|pipe| &mut pipe.ends);
                let busy = ends.filter(|end| end.is_open && end.coming.len() > 1);
                let Some(end) = rng.choice(busy.collect::<Vec<_>>()) else { return false };
                let at = rng.usize(1..end.coming.len());
                end.coming.swap(at - 1, at);
                if self == Self::Replay {
                    // The later piece now comes twice, after the earlier.
                    end.queued += end.coming[at - 1].1.len();
                    let repeated = end.coming.remove(at - 1).unwrap();
                    end.coming.insert(at, repeated.clone());
                    end.coming.insert(at, repeated);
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
