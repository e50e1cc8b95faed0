//! A minimum over all ranks. It is the last step of start-up, for a value that a rank knows only
//! once it has the rank table.
//!
//! In step k, each rank sends the minimum so far to the rank 2^k after it, which is a neighbour.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, mpsc},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    ControlChannel, Error, Event, EventHandler, Gone, Job, background, error,
    message::START_UP_CHANNEL, rank_table, wire,
};

#[derive(Serialize, Deserialize)]
pub(crate) enum MinMsg {
    Min(u64),
    Ping,
    Pong,
}

struct Forward(mpsc::Sender<Event>);

impl EventHandler for Forward {
    fn deliver(&self, event: Event) -> Option<Vec<u8>> {
        match &event {
            Event::Message { bytes, .. } if matches!(wire::decode(bytes), Ok(MinMsg::Ping)) => {
                Some(wire::body(&MinMsg::Pong))
            }
            _ => self.0.deliver(event),
        }
    }
}

struct Exchange<'a> {
    job: &'a Job,
    channel: ControlChannel,
    events: mpsc::Receiver<Event>,
    heard: BTreeMap<u32, u64>,
    present: BTreeSet<u32>,
    gone: BTreeMap<u32, Gone>,
}

impl Job {
    /// The minimum of the values that the ranks give. Every rank calls this, once in a job. If a
    /// rank is lost, or has not called within `timeout`, all the others fail and name it.
    pub fn allreduce_min(&self, value: u64, timeout: Option<Duration>) -> Result<u64, Error> {
        let (sender, events) = mpsc::channel();
        let channel = self.open(START_UP_CHANNEL, Arc::new(Forward(sender)));
        let (heard, present, gone) = Default::default();
        let mut exchange = Exchange { job: self, channel, events, heard, present, gone };
        let min = exchange.run(value, background::deadline(timeout));
        if let Err(error) = &min {
            exchange.channel.announce(wire::body(error));
        }
        // Flush, so that the others can finish even if this process exits now.
        self.member().flush();
        min
    }
}

impl Exchange<'_> {
    fn run(&mut self, mut min: u64, deadline: Instant) -> Result<u64, Error> {
        let rank = self.job.rank();
        let size = self.job.member().rank_table.size();
        for step in rank_table::steps(size) {
            self.channel.send((rank + step) % size, wire::body(&MinMsg::Min(min)));
            let from = (rank + size - step) % size;
            while !self.heard.contains_key(&from) {
                if let Some((&lost, why)) =
                    [rank, from].iter().find_map(|r| self.gone.get_key_value(r))
                {
                    return Err(Error::lost(lost, &self.job.ranks()[lost as usize].host_name, why));
                }
                if !self.receive(deadline)? {
                    return self.fail_naming_late_ranks(from);
                }
            }
            min = min.min(self.heard[&from]);
        }
        Ok(min)
    }

    /// Handles one event, or returns false if none came by `deadline`.
    fn receive(&mut self, deadline: Instant) -> Result<bool, Error> {
        match self.events.recv_timeout(background::remaining(deadline)) {
            Ok(Event::Message { from, bytes }) => match wire::decode(&bytes) {
                Ok(MinMsg::Min(value)) => drop(self.heard.insert(from, value)),
                _ => drop(self.present.insert(from)),
            },
            Ok(Event::Announcement { bytes, .. }) => wire::decode(&bytes).map_or(Ok(()), Err)?,
            Ok(Event::Gone { rank, why }) => drop(self.gone.insert(rank, why)),
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    /// Pings every rank, and fails naming those that have not come this far, or else `awaited`.
    fn fail_naming_late_ranks(&mut self, awaited: u32) -> Result<u64, Error> {
        let others =
            (0..self.job.member().rank_table.size()).filter(|rank| *rank != self.job.rank());
        others.clone().for_each(|rank| self.channel.send_once(rank, wire::body(&MinMsg::Ping)));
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
