//! A long link between two tap interfaces, for kernels that have no `netem`.
//!
//! `oxccl-compare-delay-line MILLISECONDS TAP TAP` passes each frame from one tap to the other after
//! half of that round trip, until it is killed. It limits no rate.

use std::{
    collections::VecDeque,
    env,
    fs::File,
    io::{self, Read, Write},
    mem,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const MAX_FRAME: usize = 1 << 16;

/// Frames are passed on at least this often. Waking for each would take a core from the ranks.
const TICK: Duration = Duration::from_micros(200);

struct Frame {
    due: Instant,
    to: usize,
    bytes: Vec<u8>,
    len: usize,
}

fn attach(name: &str) -> io::Result<File> {
    let mut options = File::options();
    let tap = options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    // SAFETY: zero is a valid `ifreq`, which is what this ioctl reads, and its name stays
    // terminated.
    let result = unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        let letters = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
        letters.zip(name.bytes()).for_each(|(letter, byte)| *letter = byte as _);
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as _;
        libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &request)
    };
    if result == 0 { Ok(tap) } else { Err(io::Error::last_os_error()) }
}

fn main() -> Result<()> {
    let [_, milliseconds, near, far] = &Vec::from_iter(env::args())[..] else {
        bail!("usage: oxccl-compare-delay-line MILLISECONDS TAP TAP");
    };
    let delay = Duration::from_millis(milliseconds.parse()?) / 2;
    let open = |name| attach(name).with_context(|| format!("cannot attach to {name}"));
    let taps = [open(near)?, open(far)?];
    let mut in_flight = VecDeque::<Frame>::new();
    let mut spare = Vec::new();
    loop {
        let until_due = |next: &Frame| next.due.saturating_duration_since(Instant::now()).max(TICK);
        let timeout = in_flight.front().map(until_due).map(Timespec::try_from).transpose()?;
        poll(&mut taps.each_ref().map(|tap| PollFd::new(tap, PollFlags::IN)), timeout.as_ref())?;
        for (from, mut tap) in taps.iter().enumerate() {
            loop {
                let mut bytes = spare.pop().unwrap_or_else(|| vec![0; MAX_FRAME]);
                let Ok(len) = tap.read(&mut bytes) else { break spare.push(bytes) };
                in_flight.push_back(Frame {
                    due: Instant::now() + delay,
                    to: 1 - from,
                    bytes,
                    len,
                });
            }
        }
        let now = Instant::now();
        while let Some(frame) = in_flight.pop_front_if(|frame| frame.due <= now) {
            // A tap that is not up yet drops the frame, as a wire would.
            _ = (&taps[frame.to]).write(&frame.bytes[..frame.len]);
            spare.push(frame.bytes);
        }
    }
}
