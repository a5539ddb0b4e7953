//! Reads a process's memory and CPU usage from Linux's `/proc`.

use std::{fs, time::Duration};

/// The unit of the times in `/proc`, which does not depend on the kernel's own tick.
const TICK: Duration = Duration::from_millis(10);

pub struct Usage {
    pub memory: usize,
    pub peak_memory: usize,
    pub cpu: Duration,
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).expect("the benchmark needs Linux's /proc");
        let status = read("status");
        let stat = read("stat");
        let bytes = |field| {
            let kibibytes = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB")).unwrap();
            kibibytes.trim().parse::<usize>().unwrap() * 1024
        };
        // User and system time are the 12th and 13th fields after the program's name.
        let times = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
        Self {
            memory: bytes("RssAnon:"),
            peak_memory: bytes("VmHWM:"),
            cpu: times.map(|ticks| TICK * ticks.parse().unwrap()).sum(),
        }
    }
}
