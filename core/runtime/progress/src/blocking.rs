//! Keeps another library progressing during work that blocks.

use std::{io, panic, thread, time::Duration};

/// Start-up and shutdown take milliseconds, and their threads may share this thread's core.
const PAUSE: Duration = Duration::from_micros(50);

/// Runs `work` on a new thread, and calls `progress` on this thread until the work is done.
pub fn block_with_progress<T: Send>(
    work: impl FnOnce() -> T + Send,
    mut progress: impl FnMut(),
) -> io::Result<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().name("oxccl-blocking".into());
        let worker = worker.spawn_scoped(scope, work)?;
        while !worker.is_finished() {
            progress();
            thread::sleep(PAUSE);
        }
        Ok(worker.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })
}
