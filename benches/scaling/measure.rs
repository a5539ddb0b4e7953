//! Measures the CPU time and the wall time of child processes.

use std::{
    mem::MaybeUninit,
    process::Stdio,
    time::{Duration, Instant},
};

use crate::support::node::Node;

/// The cost of some work.
pub struct Cost {
    /// The user and system time of the child processes.
    pub cpu: Duration,
    pub wall: Duration,
}

/// Measures `work`. The CPU time is that of every child process that is waited for meanwhile, over its whole life. To
/// measure a server, start and stop it inside `work`.
pub async fn cost_of(work: impl Future<Output = ()>) -> Cost {
    let cpu_before = children_cpu();
    let started = Instant::now();
    work.await;
    Cost { cpu: children_cpu() - cpu_before, wall: started.elapsed() }
}

/// Runs and measures one command, and discards its output. Panics if the command fails.
pub async fn run(node: &Node, args: &[&str]) -> Cost {
    let mut command = node.command(args);
    command.stdout(Stdio::null()).stderr(Stdio::piped());
    cost_of(async {
        let output = command.spawn().unwrap().wait_with_output().await.unwrap();
        assert!(output.status.success(), "coldlog {args:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    })
    .await
}

/// Returns the CPU time of all child processes that have been waited for. `/proc` has the same figure, but only in
/// steps of 10 ms.
#[allow(unsafe_code, reason = "neither std nor rustix wraps getrusage")]
fn children_cpu() -> Duration {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: The pointer is valid for writing one `rusage`, and all zeros is a valid value of that type.
    let usage = unsafe {
        assert_eq!(libc::getrusage(libc::RUSAGE_CHILDREN, usage.as_mut_ptr()), 0);
        usage.assume_init()
    };
    let duration = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    duration(usage.ru_utime) + duration(usage.ru_stime)
}
