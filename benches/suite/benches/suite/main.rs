//! The criterion suite. `cargo bench` times it, and `cargo test` runs each benchmark once.

mod abstraction;
mod boundary;
mod collectives;
mod communicators;
mod kernels;
mod pair;
mod plans;
mod transports;

use std::time::Duration;

use criterion::Criterion;

fn main() {
    // About a second for each, unless the command line says otherwise.
    let criterion = &mut Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(700))
        .sample_size(20)
        .nresamples(10_000)
        .configure_from_args();
    kernels::run(criterion);
    transports::run(criterion);
    boundary::run(criterion);
    plans::run(criterion);
    collectives::run(criterion);
    communicators::run(criterion);
    abstraction::run(criterion);
    criterion.final_summary();
}
