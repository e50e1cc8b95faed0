//! Lets a reduction write its result straight to where its sends would copy it: the buffers of
//! peers that have granted them, one recycled buffer, or slices that several peers read.

use oxccl_link::{Links, MAX_GRANTED_WRITE, Multicast, RawBuf};

use super::{Execution, StepError, tiles::Reduction};
use crate::schedule::{RemoteOperand, Schedule, StepKind};

/// Where a reduction's next elements go, besides its own target.
enum Destination {
    /// Nowhere yet. Any sends will read the target.
    Target,
    /// Into memory that every peer has granted, which is in `Execution::copies`.
    Granted,
    /// Into the next frame of the only send.
    Frame(RawBuf),
    /// Into the pool, where the sends will find them.
    Staged(RawBuf),
}

fn remote_of(schedule: &Schedule, send: usize) -> &RemoteOperand {
    let StepKind::Send { to, .. } = &schedule.steps[send].kind else {
        unreachable!("it is a send")
    };
    to
}

impl Execution {
    /// Grants each peer the memory of the reply that the call expects from it.
    #[inline(never)]
    pub(super) fn open_grants(&mut self, schedule: &Schedule, links: &mut Links) {
        for &send in &schedule.sends_with_replies {
            let step = &schedule.steps[send];
            let reply = &schedule.steps[step.fast_paths.reply.expect("the send has a reply")];
            let (StepKind::Send { from: terms, .. }, StepKind::Receive { from, to }) =
                (&step.kind, &reply.kind)
            else {
                unreachable!("a reply is a receive")
            };
            // In place, the peer may overwrite only the very bytes that it has read.
            let [terms, sums] = [terms, to].map(|operand| self.range(operand, 0, step.count));
            let distance = terms.start().addr().abs_diff(sums.start().addr());
            if let Some((link, resources)) = links.get_shm(from.link)
                && (distance == 0 || distance >= sums.size())
            {
                // SAFETY: the call has its output until it ends the grants, or the engine stops.
                unsafe {
                    link.grant(resources, from.step_signature, sums, self.buffers[to.buffer])
                };
            }
        }
    }

    /// Ends what the call has arranged with its links, now that it is complete.
    #[inline]
    pub(crate) fn finish(&self, schedule: &Schedule, links: &mut Links) {
        links.resources.end_multicasts();
        for &send in &schedule.sends_with_replies {
            if let Some((link, _)) = links.get_shm(remote_of(schedule, send).link) {
                link.end_grant();
            }
        }
    }

    /// Combines some of the `count` collected elements into `target`, and sends them at once where
    /// that saves a pass. Returns how many.
    #[inline(never)]
    pub(super) fn combine_and_send(
        &mut self,
        schedule: &Schedule,
        index: usize,
        target: RawBuf,
        mut count: usize,
        links: &mut Links,
    ) -> Result<usize, StepError> {
        let step = &schedule.steps[index];
        let StepKind::Reduce { inputs, to, divisor } = &step.kind else {
            unreachable!("it is a reduction")
        };
        let sends = &step.fast_paths.fused_sends;
        let cursor = self.cursors[index];
        let position = (cursor.round.wrapping_mul(schedule.chunk) + cursor.offset) * to.width;

        // Phase 1: find where the result goes, which may have room for only some elements.
        self.copies.clear();
        self.copies.reserve(sends.len() + 1);
        let destination = self.choose_destination(schedule, index, position, &mut count, links)?;
        let mut is_non_temporal = schedule.is_non_temporal(index);
        let first = match destination {
            Destination::Frame(room) | Destination::Staged(room) => {
                count = room.size() / to.width;
                Some(room)
            }
            Destination::Granted => (!is_non_temporal).then_some(target),
            Destination::Target => {
                // A result that its sends are about to read stays in the cache.
                is_non_temporal &= sends.is_empty();
                (!is_non_temporal).then_some(target)
            }
        };
        self.copies.extend((first != Some(target)).then_some(target));

        // Phase 2: reduce.
        let operator = self.args.combine;
        let (copies, divisor) = (&self.copies, *divisor);
        let reduction =
            Reduction { schedule, operator, inputs, to, divisor, first, copies, is_non_temporal };
        reduction.run(&mut self.sources, count, &links.resources)?;
        if matches!(destination, Destination::Target | Destination::Staged(_)) {
            return Ok(count);
        }

        // Phase 3: send. Check the inputs first, since the receivers cannot tell whether the
        // inputs' senders had aborted.
        for from in step.remotes() {
            if let Some((link, _)) = links.get_shm(from.link) {
                link.confirm_viewed().map_err(|error| StepError::Link(from.link, error))?;
            }
        }
        let bytes = count * to.width;
        for &send in sends {
            let remote = remote_of(schedule, send);
            let (link, resources) = links.get_shm(remote.link).expect("the link had room");
            match destination {
                Destination::Granted => {
                    link.commit_write(resources, self.match_info(remote), position, bytes)
                }
                _ => link.commit_send(resources, self.match_info(remote), bytes),
            }
            self.cursors[send].offset += bytes;
        }
        Ok(count)
    }

    /// Reserves room for up to `count` elements, which start `position` bytes into the step's
    /// result.
    fn choose_destination(
        &mut self,
        schedule: &Schedule,
        index: usize,
        position: usize,
        count: &mut usize,
        links: &mut Links,
    ) -> Result<Destination, StepError> {
        let step = &schedule.steps[index];
        let sends = &step.fast_paths.fused_sends;
        let Some(&send) = sends.first() else { return Ok(Destination::Target) };
        let remote = remote_of(schedule, send);

        // Only a send that has kept pace with the reduction can take the next bytes.
        let own = self.cursors[index];
        let are_in_step = sends.iter().all(|&send| {
            let cursor = self.cursors[send];
            (cursor.round, cursor.offset) == (own.round, own.offset * remote.width)
                && self.has_turn(schedule, send)
        });
        if are_in_step && self.begin_granted_writes(schedule, sends, position, count, links)? {
            return Ok(Destination::Granted);
        }
        let bytes = *count * remote.width;
        let staged =
            sends.iter().find_map(|&send| Some((send, schedule.steps[send].fast_paths.multicast?)));
        let room = match staged {
            Some((send, (message, readers))) => {
                links.get_shm(remote_of(schedule, send).link).and_then(|(link, resources)| {
                    let multicast = Multicast { message, position, readers };
                    link.stage(resources, multicast, bytes, remote.width).map(Destination::Staged)
                })
            }
            None if are_in_step && sends.len() == 1 => {
                links.get_shm(remote.link).and_then(|(link, resources)| {
                    let overwrites_input =
                        step.remotes().any(|it| (it.link, it.wide) == (remote.link, remote.wide));
                    link.reserve_send(resources, bytes, remote.width, overwrites_input)
                        .map(Destination::Frame)
                })
            }
            None => None,
        };
        Ok(room.unwrap_or(Destination::Target))
    }

    /// Announces a write to the peer of each of the `sends`, and puts their memory in `copies`, if
    /// all of them have granted `position`. It lowers `count` to end where a grant ends or begins.
    fn begin_granted_writes(
        &mut self,
        schedule: &Schedule,
        sends: &[usize],
        position: usize,
        count: &mut usize,
        links: &mut Links,
    ) -> Result<bool, StepError> {
        let remotes = || sends.iter().map(|&send| remote_of(schedule, send));
        let width = remote_of(schedule, sends[0]).width;
        let mut writable = position..position + MAX_GRANTED_WRITE;
        for remote in remotes() {
            let granted = links
                .get_shm(remote.link)
                .map(|(link, resources)| link.granted_memory(resources, remote.step_signature));
            let granted =
                granted.transpose().map_err(|error| StepError::Link(remote.link, error))?;
            let Some(granted) = granted.flatten().filter(|it| position + width <= it.positions.end)
            else {
                self.copies.clear();
                return Ok(false);
            };
            writable = writable.start.max(granted.positions.start)
                ..writable.end.min(granted.positions.end);
            self.copies.push(granted.memory.skip(position));
        }
        if writable.start > position {
            *count = (writable.start - position).div_ceil(width).min(*count);
            self.copies.clear();
            return Ok(false);
        }
        *count = (writable.len() / width).min(*count);
        for remote in remotes() {
            let (link, _) = links.get_shm(remote.link).expect("the link has a grant");
            link.begin_write(position).map_err(|error| StepError::Link(remote.link, error))?;
        }
        Ok(true)
    }
}
