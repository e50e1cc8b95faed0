//! The example network, with faults.

#[path = "broken_net/careless_tcp.rs"]
mod careless_tcp;
mod common;

use std::{
    fs::File,
    mem,
    os::{fd::AsRawFd, unix::net::UnixStream},
    process,
    sync::atomic::{AtomicUsize, Ordering},
    thread::{self, ThreadId},
    time::Duration,
};

use oxccl_sdk::{
    Connection, Error, Host, Listener, Net, NetDevice, NetProperties, NetWake, Plugin,
    ReceiveBuffer, Result, SendBuffer,
};

use crate::common::{choose_fault, faults, has};

faults! {
    no_adapters: "net.start", "it has no adapters";
    dead_adapter: "net.connect", "`connect` failed: no route";
    panics: "net.connect", "plugin broken panicked: out of luck";
    crashes: "net.connect", "SIGABRT";
    exits: "net.connect", "the process ended (exit status: 0)";
    binds_any_address: "net.address", "it binds 0.0.0.0:";
    announces_any_address: "net.address", "must announce that address, and not 0.0.0.0";
    reorders: "net.order", "a message is larger than its buffer";
    corrupts: "net.order", "message 1, of 4096 bytes, arrived wrong from byte 4000";
    overruns: "net.order", "bytes outside the buffer of message 0";
    completes_early: "net.order", "arrived wrong";
    skips_empty: "net.empty", "no message completed";
    truncates: "net.huge", "arrived with 1048576 bytes, and not 2097152";
    sequence_wraps: "net.long-run", "after 65535 messages";
    half_duplex: "net.duplex", "no message completed";
    few_connections: "net.many", "too many connections";
    bound_to_thread: "net.threads", "wrong thread";
    accept_blocks: "net.blocking", "`accept` did not return";
    sleeps: "net.blocking", "an idle `poll_receive` always takes";
    never_waits: "net.back-pressure", "completed with no receive posted";
    never_wakes: "net.wake", "showed nothing of a receive";
    timer_always_due: "net.timers", "asked to be polled at once";
    timer_sleeps: "net.timers", "an idle `run_timers` always takes";
    lingers: "net.close", "after the drop";
    raises_sigpipe: "net.dead-peer", "SIGPIPE";
    leaks_descriptors: "net.leaks", "descriptors behind";
    leaks_threads: "net.leaks", "threads behind";
    leaks_memory: "net.leaks", "KiB of memory behind";
    wears_out: "net.speed", "worn out";
}

oxccl_sdk::plugin!(Plugin::new("broken").net(start), export_if = any());

fn start(host: &Host) -> Result<Box<dyn Net>> {
    choose_fault(host);
    if has("binds_any_address") || has("announces_any_address") {
        return Ok(Box::new(careless_tcp::Tcp(host.address().unwrap())));
    }
    Ok(Box::new(Faulty(oxccl_example_net::start(host)?)))
}

struct Faulty<T>(T);

fn refuse_if(is_refused: bool, why: &str) -> Result<()> {
    if is_refused { Err(Error::new(why)) } else { Ok(()) }
}

impl Net for Faulty<Box<dyn Net>> {
    fn properties(&self) -> NetProperties {
        self.0.properties()
    }

    fn devices(&self) -> Result<Vec<NetDevice>> {
        Ok(vec![NetDevice::new("bent"); if has("no_adapters") { 0 } else { 2 }])
    }

    fn listen(&self, device: usize) -> Result<Box<dyn Listener>> {
        Ok(Box::new(Faulty(self.0.listen(device)?)))
    }

    fn connect(&self, device: usize, address: &[u8]) -> Result<Box<dyn Connection>> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let made = MADE.fetch_add(1, Ordering::Relaxed);
        refuse_if(has("few_connections") && made == 16, "too many connections")?;
        refuse_if(has("dead_adapter") && device == 1, "no route")?;
        assert!(!has("panics"), "out of luck");
        if has("crashes") {
            process::abort();
        } else if has("exits") {
            process::exit(0);
        } else if has("leaks_descriptors") {
            mem::forget(File::open("/dev/null")?);
        } else if has("leaks_threads") {
            thread::spawn(|| thread::sleep(Duration::MAX));
        } else if has("leaks_memory") {
            mem::forget(vec![1u8; 100_000]);
        }
        FaultyConnection::over(self.0.connect(device, address)?)
    }
}

impl Listener for Faulty<Box<dyn Listener>> {
    fn address(&self) -> Result<Vec<u8>> {
        self.0.address()
    }

    fn accept(&mut self) -> Result<Option<Box<dyn Connection>>> {
        loop {
            match self.0.accept()? {
                None if has("accept_blocks") => thread::sleep(Duration::from_millis(1)),
                found => return found.map(FaultyConnection::over).transpose(),
            }
        }
    }
}

struct FaultyConnection {
    /// None only while it is dropped.
    inner: Option<Box<dyn Connection>>,
    /// Sends that have not been passed on.
    kept: Vec<SendBuffer>,
    /// Sends that are given back without having left.
    skipped: Vec<SendBuffer>,
    sending: usize,
    received: usize,
    thread: ThreadId,
    silent: (UnixStream, UnixStream),
}

impl FaultyConnection {
    fn over(inner: Box<dyn Connection>) -> Result<Box<dyn Connection>> {
        let (kept, skipped, sending, received) = Default::default();
        let inner = Some(inner);
        let thread = thread::current().id();
        let silent = UnixStream::pair()?;
        Ok(Box::new(Self { inner, kept, skipped, sending, received, thread, silent }))
    }

    fn inner(&mut self) -> &mut dyn Connection {
        self.inner.as_deref_mut().unwrap()
    }
}

// SAFETY: without a fault, the buffers go to the inner connection, which is dropped with this one.
// With one, the promise is broken on purpose, on memory that the check keeps alive.
unsafe impl Connection for FaultyConnection {
    fn post_send(&mut self, buffer: SendBuffer) -> Result<()> {
        refuse_if(has("bound_to_thread") && thread::current().id() != self.thread, "wrong thread")?;
        let size = buffer.raw().size;
        if has("skips_empty") && size == 0 || has("never_waits") && size > 100_000 {
            self.skipped.push(buffer);
            return Ok(());
        } else if has("reorders") {
            self.kept.push(buffer);
            return Ok(());
        } else if has("completes_early") && size == 4096 {
            // SAFETY: the buffer is plain data. Having two of it is the fault.
            self.skipped.push(unsafe { std::ptr::read(&buffer) });
        }
        self.sending += 1;
        self.inner().post_send(buffer)
    }

    fn post_receive(&mut self, buffer: ReceiveBuffer) -> Result<()> {
        self.inner().post_receive(buffer)
    }

    fn poll_send(&mut self) -> Result<Option<SendBuffer>> {
        if let Some(buffer) = self.skipped.pop() {
            return Ok(Some(buffer));
        }
        while let Some(buffer) = self.kept.pop() {
            self.sending += 1;
            self.inner().post_send(buffer)?;
        }
        let done = self.inner().poll_send();
        if has("raises_sigpipe") && done.is_err() {
            // SAFETY: it takes no pointer.
            unsafe { libc::raise(libc::SIGPIPE) };
        }
        let done = done?.inspect(|_| self.sending -= 1);
        Ok(done.filter(|buffer| !has("completes_early") || buffer.raw().size != 4096))
    }

    fn poll_receive(&mut self) -> Result<Option<(ReceiveBuffer, usize)>> {
        if has("sleeps") {
            thread::sleep(Duration::from_millis(2));
        } else if has("half_duplex") && self.sending > 0 {
            return Ok(None);
        }
        let Some((mut buffer, size)) = self.inner().poll_receive()? else { return Ok(None) };
        // The sender's number has 16 bits, and the receiver drops what looks like a duplicate.
        if has("sequence_wraps") && usize::from(self.received as u16) < self.received {
            return self.inner().post_receive(buffer).map(|()| None);
        }
        self.received += 1;
        refuse_if(has("wears_out") && self.received > 40, "worn out")?;
        if has("corrupts") && size > 4000 {
            buffer.bytes_mut()[4000] ^= 1;
        } else if has("overruns") && size == 1 {
            // SAFETY: the check has memory of its own there.
            unsafe { buffer.raw().address.add(buffer.raw().size).write(0) };
        }
        Ok(Some((buffer, if has("truncates") { size.min(1 << 20) } else { size })))
    }

    fn wake(&mut self, sends: bool) -> Option<NetWake> {
        let silence = NetWake { descriptor: self.silent.0.as_raw_fd(), writable: false };
        let is_silent = has("never_wakes") || has("relies_on_timers");
        if is_silent { Some(silence) } else { self.inner().wake(sends) }
    }

    fn run_timers(&mut self) -> Result<Option<Duration>> {
        if has("timer_sleeps") {
            thread::sleep(Duration::from_millis(2));
        }
        let period = Duration::from_millis(if has("timer_always_due") { 0 } else { 3 });
        let has_timers =
            ["timer_always_due", "timer_sleeps", "relies_on_timers"].into_iter().any(has);
        Ok(has_timers.then_some(period))
    }
}

impl Drop for FaultyConnection {
    fn drop(&mut self) {
        if let Some(mut inner) = self.inner.take().filter(|_| has("lingers")) {
            thread::spawn(move || {
                while matches!(inner.poll_receive(), Ok(None)) {
                    thread::sleep(Duration::from_millis(1));
                }
            });
        }
    }
}

#[test]
fn a_broken_basic_rule_leaves_the_rest_untried() {
    let report = common::check("no_adapters", &["net.start", "net.order"], 30).to_string();
    let last = report.lines().last().unwrap();
    assert!(
        last.starts_with("untried net.order") && last.ends_with("net.start is broken"),
        "{report}"
    );
}

#[test]
fn a_network_may_rely_on_its_timers_to_wake_a_rank() {
    let rules = ["net.wake", "net.timers", "net.close", "net.dead-peer", "net.leaks"];
    let report = common::check("relies_on_timers", &rules, 30);
    assert!(report.broken().is_empty() && !report.to_string().contains("it has none"), "{report}");
}
