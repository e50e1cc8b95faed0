//! Byte streams in memory, with delays and short reads and writes, that can be broken.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use fastrand::Rng;
use oxccl_link::LinkEvent;
use oxccl_sdk::{
    Connection, Error, Listener, Net, NetDevice, NetProperties, Result, Stream, StreamConnection,
};

/// A network, and one of its rails.
pub(crate) type Rail = (usize, usize);

/// How one end of a connection behaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Healthy,
    /// Errors.
    Reset,
    /// Nothing comes, and what it writes is lost.
    Silent,
}

pub(crate) struct PipeEnd {
    pub(crate) rank: Option<usize>,
    pub(crate) health: Health,
    /// What is on its way here, and when each piece arrives.
    pub(crate) coming: VecDeque<(Duration, VecDeque<u8>)>,
    pub(crate) queued: usize,
    pub(crate) is_open: bool,
}

pub(crate) struct SimPipe {
    pub(crate) rail: Rail,
    /// The one that connected, and the one that accepted.
    pub(crate) ends: [PipeEnd; 2],
    capacity: usize,
}

pub(crate) struct SimWorld {
    pub(crate) rng: Rng,
    pub(crate) now: Duration,
    pub(crate) pipes: Vec<SimPipe>,
    /// Each listener's rank and rail, and the pipes that wait at it.
    pub(crate) listeners: BTreeMap<u64, (usize, Rail, VecDeque<usize>)>,
    listened: u64,
    /// What a connection to or from a rank's rail meets, if that is cut.
    pub(crate) cuts: BTreeMap<(usize, Rail), Health>,
    /// Whether a write of over 1,200 bytes silences its connection, as under a wrong MTU.
    pub(crate) drops_large_writes: bool,
    /// How many bytes each new pipe holds, unless that is random.
    pub(crate) capacity: Option<usize>,
    /// What each rank has counted of its links.
    pub(crate) events: Vec<(usize, LinkEvent)>,
    /// The longest that bytes take.
    pub(crate) latency: Duration,
    /// Counts the reads and writes that moved something.
    pub(crate) progress_count: u64,
}

#[derive(Clone)]
pub(crate) struct SharedWorld(Arc<Mutex<SimWorld>>);

impl SharedWorld {
    pub(crate) fn new(mut rng: Rng) -> Self {
        let latency = Duration::from_micros([0, 50, 3000, 40_000][rng.usize(..4)]);
        let (now, pipes, listeners, listened, cuts, progress_count) = Default::default();
        let world = SimWorld {
            rng,
            now,
            pipes,
            listeners,
            listened,
            cuts,
            drops_large_writes: false,
            capacity: None,
            events: Vec::new(),
            latency,
            progress_count,
        };
        Self(Arc::new(Mutex::new(world)))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, SimWorld> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SimWorld {
    /// When something that is sent now arrives, unless what is ahead of it is later.
    pub(crate) fn arrival(&mut self) -> Duration {
        self.now + self.latency.mul_f32(self.rng.f32())
    }

    /// Connects `rank`, or an intruder, to a listener, and returns the pipe.
    pub(crate) fn connect(&mut self, rank: Option<usize>, rail: Rail, listener: u64) -> usize {
        let found = self.listeners.get(&listener).map(|&(rank, rail, _)| (rank, rail));
        let cut = |place: Option<_>| self.cuts.get(&place?).copied();
        let health = cut(rank.map(|rank| (rank, rail))).or(cut(found));
        let health =
            health.unwrap_or(if found.is_some() { Health::Healthy } else { Health::Reset });
        let end =
            |rank| PipeEnd { rank, health, coming: VecDeque::new(), queued: 0, is_open: true };
        let ends = [end(rank), end(found.map(|found| found.0))];
        let capacity = [3000, 70_000, 70_000, 1 << 20][self.rng.usize(..4)];
        let capacity = self.capacity.unwrap_or(capacity);
        if let Some(listener) =
            self.listeners.get_mut(&listener).filter(|_| health == Health::Healthy)
        {
            listener.2.push_back(self.pipes.len());
        }
        self.pipes.push(SimPipe { rail, ends, capacity });
        self.pipes.len() - 1
    }

    /// Cuts some of a rank's rails. `signs` say what its ends, and its peers', then do.
    pub(crate) fn cut(&mut self, rank: usize, is_cut: &dyn Fn(Rail) -> bool, signs: [Health; 2]) {
        let rails = (0..2).flat_map(|net| (0..3).map(move |rail| (net, rail)));
        self.cuts.extend(rails.filter(|&rail| is_cut(rail)).map(|rail| ((rank, rail), signs[0])));
        for pipe in self.pipes.iter_mut().filter(|pipe| is_cut(pipe.rail)) {
            if let Some(side) = pipe.ends.iter().position(|end| end.rank == Some(rank)) {
                (pipe.ends[side].health, pipe.ends[1 - side].health) = signs.into();
            }
        }
    }

    /// How many of `len` bytes one call moves.
    fn share(&mut self, len: usize) -> io::Result<usize> {
        let most = match self.rng.usize(..10) {
            0 => 0,
            1 => self.rng.usize(1..60),
            2 => self.rng.usize(1..5000),
            _ => len,
        };
        self.progress_count += u64::from(len.min(most) > 0);
        Some(len.min(most)).filter(|&len| len > 0).ok_or(ErrorKind::WouldBlock.into())
    }

    pub(crate) fn write(
        &mut self,
        pipe: usize,
        side: usize,
        from: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        let SimPipe { ends, capacity, .. } = &self.pipes[pipe];
        let own = &ends[side];
        let far = &ends[1 - side];
        if own.health == Health::Reset || own.health == Health::Healthy && !far.is_open {
            return Err(ErrorKind::ConnectionReset.into());
        }
        let len = from
            .iter()
            .map(|slice| slice.len())
            .sum::<usize>()
            .min(capacity.saturating_sub(far.queued));
        let len = self.share(len)?;
        let arrival = self.arrival();
        let mut bytes = Vec::with_capacity(len);
        from.iter().for_each(|slice| bytes.extend(&slice[..slice.len().min(len - bytes.len())]));
        let far = &mut self.pipes[pipe].ends[1 - side];
        if self.drops_large_writes && len > 1200 {
            far.health = Health::Silent;
        }
        far.queued += len;
        far.coming.push_back((arrival, bytes.into()));
        Ok(len)
    }

    fn read(&mut self, pipe: usize, side: usize, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let ends = &self.pipes[pipe].ends;
        let arrived = match (ends[side].health, ends[side].coming.front()) {
            (Health::Reset, _) => return Err(ErrorKind::ConnectionReset.into()),
            (Health::Healthy, None) if !ends[1 - side].is_open => return Ok(0),
            (Health::Healthy, Some((arrival, bytes))) if *arrival <= self.now => bytes.len(),
            _ => 0,
        };
        let len = self.share(arrived.min(into.iter().map(|slice| slice.len()).sum()))?;
        let own = &mut self.pipes[pipe].ends[side];
        let bytes = &mut own.coming[0].1;
        assert_eq!((&bytes.make_contiguous()[..len]).read_vectored(into)?, len);
        bytes.drain(..len);
        own.queued -= len;
        own.coming.pop_front_if(|piece| piece.1.is_empty());
        Ok(len)
    }
}

struct SimSocket {
    world: SharedWorld,
    pipe: usize,
    side: usize,
}

impl Stream for SimSocket {
    fn ready(&mut self) -> io::Result<bool> {
        let mut world = self.world.lock();
        match world.pipes[self.pipe].ends[self.side].health {
            Health::Healthy => Ok(world.rng.bool()),
            Health::Reset => Err(ErrorKind::ConnectionRefused.into()),
            Health::Silent => Ok(false),
        }
    }
}

impl Read for SimSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.world.lock().read(self.pipe, self.side, buffers)
    }
}

impl Write for SimSocket {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(buffer)])
    }

    fn write_vectored(&mut self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        self.world.lock().write(self.pipe, self.side, buffers)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for SimSocket {
    fn drop(&mut self) {
        self.world.lock().pipes[self.pipe].ends[self.side].is_open = false;
    }
}

/// One rank's view of one network.
pub(crate) struct SimNetwork {
    pub(crate) world: SharedWorld,
    pub(crate) rank: usize,
    pub(crate) number: usize,
    pub(crate) rails: usize,
    pub(crate) properties: NetProperties,
    pub(crate) is_ip: bool,
}

impl Net for SimNetwork {
    fn properties(&self) -> NetProperties {
        self.properties
    }

    fn is_ip(&self) -> bool {
        self.is_ip
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok((0..self.rails).map(|rail| NetDevice::new(format!("rail{rail}"))).collect())
    }

    fn listen(&self, device: usize) -> Result<Box<dyn Listener>> {
        let mut world = self.world.lock();
        let rail = (self.number, device);
        if world.cuts.get(&(self.rank, rail)) == Some(&Health::Reset) {
            return Err(Error::new("the rail is down"));
        }
        world.listened += 1;
        let number = world.listened;
        world.listeners.insert(number, (self.rank, rail, VecDeque::new()));
        Ok(Box::new(SimListener(self.world.clone(), number)))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        let listener = u64::from_le_bytes(address.try_into()?);
        let pipe = self.world.lock().connect(Some(self.rank), (self.number, device), listener);
        Ok(Box::new(StreamConnection::new(SimSocket { world: self.world.clone(), pipe, side: 0 })))
    }
}

struct SimListener(SharedWorld, u64);

impl Listener for SimListener {
    fn address(&self) -> Result<Vec<u8>> {
        Ok(self.1.to_le_bytes().into())
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let pipe = self.0.lock().listeners.get_mut(&self.1).and_then(|found| found.2.pop_front());
        let socket = pipe.map(|pipe| SimSocket { world: self.0.clone(), pipe, side: 1 });
        Ok(socket.map(|socket| Box::new(StreamConnection::new(socket)) as _))
    }
}

impl Drop for SimListener {
    fn drop(&mut self) {
        let mut world = self.0.lock();
        for pipe in world.listeners.remove(&self.1).into_iter().flat_map(|listener| listener.2) {
            world.pipes[pipe].ends[1].is_open = false;
        }
    }
}
