//! Data-parallel gradient descent, in which one layer's gradients are averaged over the ranks
//! while the next layer's are computed.
//!
//! ```text
//! cargo build -p oxccl-examples
//! cargo run -- run --np 3 -- target/debug/overlap
//! ```

use oxccl::{Average, SharedBuffer, op};

const LAYERS: usize = 4;
const WEIGHTS: usize = 1 << 16;
const STEPS: usize = 4;
const RATE: f32 = 0.5;

/// Simulates back-propagation. The loss is half the squared distance from `sample`.
fn differentiate(weights: &[f32], sample: f32, gradient: &mut [f32]) {
    for (slope, weight) in gradient.iter_mut().zip(weights) {
        *slope = weight - sample;
    }
}

fn main() -> oxccl::Result<()> {
    let world = oxccl::init()?;
    // Each rank has its own data, so the weights approach the mean of all samples.
    let sample = 16.0 * (world.rank() + 1) as f32;
    let mut model = vec![vec![0.0; WEIGHTS]; LAYERS];
    // Peers on this host reduce directly from shared buffers. Allocate them once, and reuse them.
    let mut gradients: Vec<SharedBuffer<f32>> =
        (0..LAYERS).map(|_| SharedBuffer::zeroed(WEIGHTS)).collect::<Result<_, _>>()?;

    for step in 1..=STEPS {
        let mut requests = Vec::with_capacity(LAYERS);
        for (weights, mut gradient) in model.iter().zip(gradients.drain(..)) {
            differentiate(weights, sample, &mut gradient);
            // The request owns the buffer, and reduces it while this loop continues.
            requests.push(world.start(op::all_reduce_in_place(gradient, Average))?);
        }
        for (weights, request) in model.iter_mut().zip(requests) {
            let gradient = request.wait()?;
            for (weight, slope) in weights.iter_mut().zip(gradient.iter()) {
                *weight -= RATE * slope;
            }
            gradients.push(gradient);
        }
        if world.rank() == 0 {
            println!("step {step}: the last weight is {}", model[LAYERS - 1][WEIGHTS - 1]);
        }
    }
    Ok(())
}
