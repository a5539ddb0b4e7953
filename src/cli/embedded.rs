//! Ties the life of a sidecar to that of the broker whose plugin started it.

use std::{io, process, thread, time::Duration};

use coldlog_common::error::Result;
use rustix::process::{Signal, getpid, kill_process};

/// Requests a clean shutdown when standard input closes, which happens however the parent process ends. If the shutdown
/// takes longer than `limit`, the process exits without it.
pub fn exit_with_parent(limit: Duration) -> Result<()> {
    thread::Builder::new().name("parent-watch".into()).spawn(move || {
        let _closed_or_failed = io::copy(&mut io::stdin(), &mut io::sink());
        let _exits_anyway = kill_process(getpid(), Signal::TERM);
        thread::sleep(limit);
        process::exit(1)
    })?;
    Ok(())
}
