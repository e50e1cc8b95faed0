//! One of the two ranks of the `networks` row.
//!
//! `oxccl-compare-network BYTES CALLS ROUNDS CONTENDER...` times all-reduces. A contender is `tcp`,
//! for a plain exchange of as many bytes on one connection, or else a job of its own: `default`, or a
//! setting such as `ENCRYPT=0`. In each round the contenders take turns of CALLS calls. Rank 0 prints
//! a line for each round, with each contender's microseconds a call on the slower rank.

use std::{
    env,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};
use oxccl::{Communicator, Config, Max, Sum};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Untimed turns, in which connections are made and TCP's windows open.
const WARM_UP_ROUNDS: usize = 2;

enum Contender {
    Tcp(TcpStream),
    Oxccl(Communicator),
}

impl Contender {
    fn start(name: &str, control: &Communicator) -> Result<Self> {
        Ok(match (name, name.split_once('=')) {
            ("tcp", _) => Self::Tcp(connect(control)?),
            ("default", _) => Self::Oxccl(Config::new().init()?),
            (_, Some((name, value))) => Self::Oxccl(Config::new().set(name, value).init()?),
            _ => bail!("{name:?} is no contender"),
        })
    }

    /// Makes one call on ones, and returns what each element of the output must then be.
    fn call(&self, input: &[f32], output: &mut [f32]) -> Result<f32> {
        match self {
            Self::Oxccl(world) => Ok(world.all_reduce(input, output, Sum).map(|()| 2.0)?),
            Self::Tcp(stream) => thread::scope(|scope| {
                let sender = scope.spawn(|| (&*stream).write_all(bytemuck::cast_slice(input)));
                (&*stream).read_exact(bytemuck::cast_slice_mut(output))?;
                Ok(sender.join().expect("writing does not panic").map(|()| 1.0)?)
            }),
        }
    }
}

fn connect(control: &Communicator) -> Result<TcpStream> {
    let host = env::var("MASTER_ADDR")?;
    let listener = (control.rank() == 0).then(|| TcpListener::bind((&*host, 0))).transpose()?;
    let own = listener.as_ref().map(TcpListener::local_addr).transpose()?;
    let mut port = [own.map_or(0, |address| u32::from(address.port()))];
    control.all_reduce_in_place(&mut port, Max)?;
    let stream = match listener {
        Some(listener) => listener.accept()?.0,
        None => TcpStream::connect((&*host, port[0] as u16))?,
    };
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let (numbers, names) = arguments.split_first_chunk().context("too few arguments")?;
    let [bytes, calls, rounds] = numbers.each_ref().map(|number| number.parse::<usize>());
    let (bytes, calls, rounds) = (bytes?, calls?, rounds?);
    let control = Config::new().init()?;
    if let Some(shares) = oxccl_launch::core_shares(control.size())? {
        let mut own = CpuSet::new();
        shares[control.rank()].iter().for_each(|&core| own.set(core));
        sched_setaffinity(None, &own)?;
    }
    let contenders = names.iter().map(|name| Contender::start(name, &control));
    let contenders = contenders.collect::<Result<Vec<_>>>()?;
    let input = vec![1.0; bytes / size_of::<f32>()];
    let mut output = input.clone();
    for round in 0..WARM_UP_ROUNDS + rounds {
        let mut times = vec![0.0_f64; contenders.len()];
        // The order rotates, so that no contender always follows the same one.
        for index in (0..contenders.len()).map(|turn| (turn + round) % contenders.len()) {
            output.fill(0.0);
            control.barrier()?;
            let start = Instant::now();
            let expected =
                (0..calls).try_fold(0.0, |_, _| contenders[index].call(&input, &mut output))?;
            times[index] = start.elapsed().as_secs_f64() * 1e6 / calls as f64;
            // The check would take the processor from a rank that is still in its call.
            control.barrier()?;
            ensure!(output.iter().all(|&it| it == expected), "{} is wrong", names[index]);
        }
        control.all_reduce_in_place(&mut times, Max)?;
        if control.rank() == 0 && round >= WARM_UP_ROUNDS {
            println!("{}", Vec::from_iter(times.iter().map(f64::to_string)).join(" "));
        }
    }
    Ok(())
}
