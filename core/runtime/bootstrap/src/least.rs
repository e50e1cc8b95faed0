//! The last step of start-up, for what a rank knows only once the job has met.
//!
//! In step k each rank tells the rank 2^k after it, a neighbour, the least that it has heard.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, mpsc},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    Channel, Error, Event, Gone, Inbox, Job, background, error, message::START_UP_CHANNEL, roster,
    wire,
};

#[derive(Serialize, Deserialize)]
pub(crate) enum Letter {
    Least(u64),
    Ping,
    Pong,
}

struct Forward(mpsc::Sender<Event>);

impl Inbox for Forward {
    fn deliver(&self, event: Event) -> Option<Vec<u8>> {
        match &event {
            Event::Mail { bytes, .. } if matches!(wire::decode(bytes), Ok(Letter::Ping)) => {
                Some(wire::body(&Letter::Pong))
            }
            _ => self.0.deliver(event),
        }
    }
}

struct Exchange<'a> {
    job: &'a Job,
    channel: Channel,
    events: mpsc::Receiver<Event>,
    heard: BTreeMap<u32, u64>,
    present: BTreeSet<u32>,
    gone: BTreeMap<u32, Gone>,
}

impl Job {
    /// The least of the values that the ranks give. Every rank calls this, once in a job. If one
    /// goes instead, or has not called within `timeout`, all the others fail and name it.
    pub fn least(&self, value: u64, timeout: Option<Duration>) -> Result<u64, Error> {
        let (sender, events) = mpsc::channel();
        let channel = self.open(START_UP_CHANNEL, Arc::new(Forward(sender)));
        let (heard, present, gone) = Default::default();
        let mut exchange = Exchange { job: self, channel, events, heard, present, gone };
        let least = exchange.run(value, background::deadline(timeout));
        if let Err(error) = &least {
            exchange.channel.announce(wire::body(error));
        }
        // Should this process end now, the others still have what they need of it.
        self.node().flush();
        least
    }
}

impl Exchange<'_> {
    fn run(&mut self, mut least: u64, deadline: Instant) -> Result<u64, Error> {
        let (rank, size) = (self.job.rank(), self.job.node().roster.size());
        for step in roster::steps(size) {
            self.channel.send((rank + step) % size, wire::body(&Letter::Least(least)));
            let from = (rank + size - step) % size;
            while !self.heard.contains_key(&from) {
                if let Some((&lost, why)) =
                    [rank, from].iter().find_map(|r| self.gone.get_key_value(r))
                {
                    return Err(Error::lost(
                        lost,
                        &self.job.members()[lost as usize].host_name,
                        why,
                    ));
                }
                if !self.listen(deadline)? {
                    return self.call_roll(from);
                }
            }
            least = least.min(self.heard[&from]);
        }
        Ok(least)
    }

    /// Takes in one event, or says that none came by `deadline`.
    fn listen(&mut self, deadline: Instant) -> Result<bool, Error> {
        match self.events.recv_timeout(background::remaining(deadline)) {
            Ok(Event::Mail { from, bytes }) => match wire::decode(&bytes) {
                Ok(Letter::Least(value)) => drop(self.heard.insert(from, value)),
                _ => drop(self.present.insert(from)),
            },
            Ok(Event::Notice { bytes, .. }) => wire::decode(&bytes).map_or(Ok(()), Err)?,
            Ok(Event::Gone { rank, why }) => drop(self.gone.insert(rank, why)),
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    /// Fails, naming the ranks that have not come this far, or else the one that is `awaited`.
    fn call_roll(&mut self, awaited: u32) -> Result<u64, Error> {
        let others = (0..self.job.node().roster.size()).filter(|rank| *rank != self.job.rank());
        others.clone().for_each(|rank| self.channel.send_once(rank, wire::body(&Letter::Ping)));
        let (called, asked) = (Instant::now(), others.clone().count());
        let lasts = |heard: usize| oxccl_log::roll_call_lasts(asked, asked.saturating_sub(heard));
        while self.listen(called + lasts(self.present.len()))? {}
        let mut late = Vec::from_iter(others.filter(|rank| !self.present.contains(rank)));
        late.extend(late.is_empty().then_some(awaited));
        Err(Error::Timeout(format!("{} joined, but did not finish starting", error::list(&late))))
    }
}
