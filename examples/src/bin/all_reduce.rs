//! Sums a vector over all ranks.
//!
//! ```text
//! cargo build -p oxccl-examples
//! cargo run -- run --np 3 -- target/debug/all_reduce
//! ```

use oxccl::Sum;

fn main() -> oxccl::Result<()> {
    let world = oxccl::init()?;
    let (rank, size) = (world.rank(), world.size());

    let input = [1.0, 10.0, 100.0].map(|unit: f32| unit * (rank + 1) as f32);
    let mut output = [0.0; 3];
    world.all_reduce(&input, &mut output, Sum)?;

    println!("rank {rank} of {size}: the sum is {output:?}");
    Ok(())
}
