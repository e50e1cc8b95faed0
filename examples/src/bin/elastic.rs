//! Training that survives the loss of ranks. Kill any rank: the others shrink, start a replacement,
//! and end with exactly the weights of an undisturbed run.
//!
//! ```text
//! cargo build -p oxccl-examples
//! cargo run -- run --np 3 --keep-going -- target/debug/elastic
//! kill -9 PID    # from another terminal
//! ```

use std::{
    env,
    error::Error,
    io::{self, Read, Write},
    process::{self, Child, Command, Stdio},
    thread,
    time::Duration,
};

use oxccl::{Communicator, Config, ErrorKind, JobId, Max, Reach, Sum};

const WEIGHTS: usize = 1 << 12;
const SAMPLES: usize = 16;
const STEPS: usize = 40;

struct Model {
    step: usize,
    weights: Vec<f64>,
}

/// Simulates back-propagation over this rank's share of the samples. Whole numbers give the same
/// sum in any order, so the result does not depend on the number of ranks.
fn differentiate(world: &Communicator, model: &Model) -> Vec<f64> {
    thread::sleep(Duration::from_millis(100));
    let samples = || (world.rank()..SAMPLES).step_by(world.size());
    let slope = |weight: &f64| samples().map(|s| (weight - (s * model.step) as f64).round()).sum();
    model.weights.iter().map(slope).collect()
}

fn train(world: &Communicator, model: &mut Model) -> oxccl::Result<()> {
    // An interrupted call may have completed on only some ranks, and a replacement has no model.
    // All ranks therefore copy the model of the rank that has done the most steps.
    let mut furthest = [model.step * world.size() + world.rank()];
    world.all_reduce_in_place(&mut furthest, Max)?;
    let (step, root) = (furthest[0] / world.size(), furthest[0] % world.size());
    let mut output = vec![0.0; WEIGHTS];
    world.broadcast(&model.weights, &mut output, root)?;
    *model = Model { step, weights: output.clone() };
    println!("rank {} is process {}, from step {step}", world.rank(), process::id());

    while model.step < STEPS {
        // A failed call leaves its output unspecified, so the model changes only after it.
        world.all_reduce(&differentiate(world, model), &mut output, Sum)?;
        for (weight, slope) in model.weights.iter_mut().zip(&output) {
            *weight -= slope / (2 * SAMPLES) as f64;
        }
        model.step += 1;
    }
    Ok(())
}

/// Starts this program as one more rank. The id is a secret, so it goes through a pipe.
fn start_replacement(id: &JobId, rank: usize, size: usize) -> io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    let mut child =
        command.args([rank, size].map(|n| n.to_string())).stdin(Stdio::piped()).spawn()?;
    child.stdin.take().expect("it is piped").write_all(&id.to_bytes())?;
    Ok(child)
}

fn main() -> Result<(), Box<dyn Error>> {
    let config = Config::new();
    let mut world = match &Vec::from_iter(env::args().skip(1))[..] {
        [rank, size] => {
            let mut id = [0; 128];
            io::stdin().read_exact(&mut id)?;
            config.join(&JobId::from_bytes(&id)?, rank.parse()?, size.parse()?)?
        }
        _ => config.init()?,
    };
    let (size, mut replacements) = (world.size(), Vec::new());
    let mut model = Model { step: 0, weights: vec![0.0; WEIGHTS] };

    while let Err(error) = train(&world, &mut model) {
        if !matches!(error.kind(), ErrorKind::PeerGone | ErrorKind::Timeout) {
            return Err(error.into());
        }
        // After a partition this fails on all sides but one, so only one side starts replacements.
        world = world.shrink(&[])?;
        let mut id = None;
        if world.rank() == 0 {
            println!("{error}\n{} of {size} ranks continue", world.size());
            let id = id.insert(config.create_job(Reach::ThisHost)?);
            for rank in world.size()..size {
                replacements.push(start_replacement(id, rank, size)?);
            }
        }
        match config.grow(&world, id.as_ref(), size) {
            Ok(grown) => world = grown,
            Err(error) if error.kind() == ErrorKind::LeftOut => return Err(error.into()),
            // Either the next call fails too, or the survivors continue without replacements.
            Err(_) => {}
        }
    }
    if world.rank() == 0 {
        println!(
            "step {STEPS} on {} ranks: the last weight is {}",
            world.size(),
            model.weights[WEIGHTS - 1]
        );
    }
    drop(world);
    replacements.iter_mut().try_for_each(|child| child.wait().map(drop))?;
    Ok(())
}
