//! Runs the blocking requests for several tables in parallel, so that a commit of many tables does not wait for each
//! table in turn.

use std::{panic::resume_unwind, thread};

use tokio::runtime::Handle;

const THREADS: usize = 8;

/// Calls `work` with each item, on up to `THREADS` threads, and returns the results in the order of the items.
pub fn map<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    if items.len() <= 1 {
        return items.iter().map(work).collect();
    }
    let runtime = Handle::current();
    let run = |chunk: &[T]| {
        let _context = runtime.enter();
        chunk.iter().map(&work).collect::<Vec<R>>()
    };
    thread::scope(|scope| {
        let chunks = items.chunks(items.len().div_ceil(THREADS));
        let threads: Vec<_> = chunks.map(|chunk| scope.spawn(move || run(chunk))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}
