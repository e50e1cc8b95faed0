//! The last step of start-up, for what a rank knows only once it has the rank table. Ranks may pass
//! each other a note, and then merge a value over all ranks.
//!
//! In step k of the merge, each rank sends its value so far to the rank 2^k after it, which is a
//! neighbour.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, mpsc},
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::Instant;

use crate::{
    ControlChannel, Error, Event, EventHandler, Gone, Job, background, error,
    message::START_UP_CHANNEL, rank_table, wire,
};

#[derive(Serialize, Deserialize)]
pub(crate) enum ExchangeMsg {
    Merged(Vec<u8>),
    Note(Vec<u8>),
    Ping,
    Pong,
}

struct Forward(mpsc::Sender<Event>);

impl EventHandler for Forward {
    fn deliver(&self, event: Event) -> Option<Vec<u8>> {
        match &event {
            Event::Message { bytes, .. }
                if matches!(wire::decode(bytes), Ok(ExchangeMsg::Ping)) =>
            {
                Some(wire::body(&ExchangeMsg::Pong))
            }
            _ => self.0.deliver(event),
        }
    }
}

/// A rank's part in the last step of start-up. If a rank is lost or late, all the others fail and
/// name it.
pub struct Exchange<'a> {
    job: &'a Job,
    channel: ControlChannel,
    events: mpsc::Receiver<Event>,
    deadline: Instant,
    heard: BTreeMap<u32, Vec<u8>>,
    notes: BTreeMap<u32, Vec<u8>>,
    present: BTreeSet<u32>,
    gone: BTreeMap<u32, Gone>,
}

impl Job {
    /// Begins the last step of start-up, which may take `timeout`. Every rank calls this, once in a
    /// job, and then [`Exchange::all_reduce`].
    pub fn exchange(&self, timeout: Option<Duration>) -> Exchange<'_> {
        let (sender, events) = mpsc::channel();
        let channel = self.open(START_UP_CHANNEL, Arc::new(Forward(sender)));
        let deadline = background::deadline(timeout);
        let (heard, notes, present, gone) = Default::default();
        Exchange { job: self, channel, events, deadline, heard, notes, present, gone }
    }
}

impl Exchange<'_> {
    /// Sends `note` to the rank `to`, and returns the note that the rank `from` sends to this rank.
    pub fn pass_note(&mut self, note: Vec<u8>, to: u32, from: u32) -> Result<Vec<u8>, Error> {
        self.channel.send(to, wire::body(&ExchangeMsg::Note(note)));
        let note = self.await_rank(from, |exchange| exchange.notes.remove(&from));
        note.inspect_err(|error| self.announce(error))
    }

    /// Merges the values that the ranks give. A value may be merged in more than once, and in any
    /// order, so `merge` must be like a minimum.
    pub fn all_reduce<T: Serialize + DeserializeOwned>(
        mut self,
        mut value: T,
        merge: impl Fn(T, T) -> T,
    ) -> Result<T, Error> {
        let rank = self.job.rank();
        let size = self.job.member().rank_table.size();
        for step in rank_table::steps(size) {
            let message = ExchangeMsg::Merged(wire::body(&value));
            self.channel.send((rank + step) % size, wire::body(&message));
            let from = (rank + size - step) % size;
            let heard =
                self.await_rank(from, |exchange| wire::decode(&exchange.heard.remove(&from)?).ok());
            let heard = heard.inspect_err(|error| self.announce(error))?;
            value = merge(value, heard);
        }
        // Flush, so that the others can finish even if this process exits now.
        self.job.member().flush();
        Ok(value)
    }

    fn announce(&self, error: &Error) {
        self.channel.announce(wire::body(error));
        self.job.member().flush();
    }

    /// Handles events until `take` finds the message that the rank `from` sends.
    fn await_rank<T>(
        &mut self,
        from: u32,
        take: impl Fn(&mut Self) -> Option<T>,
    ) -> Result<T, Error> {
        loop {
            if let Some(message) = take(self) {
                return Ok(message);
            }
            let ends = [self.job.rank(), from];
            if let Some((&lost, why)) = ends.iter().find_map(|rank| self.gone.get_key_value(rank)) {
                return Err(Error::lost(lost, &self.job.ranks()[lost as usize].host_name, why));
            }
            if !self.receive(self.deadline)? {
                self.fail_naming_late_ranks(from)?;
            }
        }
    }

    /// Handles one event, or returns false if none came by `deadline`.
    fn receive(&mut self, deadline: Instant) -> Result<bool, Error> {
        match self.events.recv_timeout(background::remaining(deadline)) {
            Ok(Event::Message { from, bytes }) => match wire::decode(&bytes) {
                Ok(ExchangeMsg::Merged(value)) => drop(self.heard.insert(from, value)),
                Ok(ExchangeMsg::Note(note)) => drop(self.notes.insert(from, note)),
                _ => drop(self.present.insert(from)),
            },
            Ok(Event::Announcement { bytes, .. }) => wire::decode(&bytes).map_or(Ok(()), Err)?,
            Ok(Event::Gone { rank, why }) => drop(self.gone.insert(rank, why)),
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    /// Pings every rank, and fails naming those that have not come this far, or else `awaited`.
    fn fail_naming_late_ranks(&mut self, awaited: u32) -> Result<(), Error> {
        let others =
            (0..self.job.member().rank_table.size()).filter(|rank| *rank != self.job.rank());
        others
            .clone()
            .for_each(|rank| self.channel.send_once(rank, wire::body(&ExchangeMsg::Ping)));
        let called = Instant::now();
        let asked = others.clone().count();
        let lasts =
            |heard: usize| oxccl_log::status_query_duration(asked, asked.saturating_sub(heard));
        while self.receive(called + lasts(self.present.len()))? {}
        let mut late = Vec::from_iter(others.filter(|rank| !self.present.contains(rank)));
        late.extend(late.is_empty().then_some(awaited));
        Err(Error::Timeout(format!("{} joined, but did not finish starting", error::list(&late))))
    }
}
