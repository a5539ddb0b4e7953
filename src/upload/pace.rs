//! Holds all uploads together to a rate.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

pub struct Pace {
    /// In bytes a second; 0 is no limit.
    rate: u64,
    /// When everything let through so far is paid for.
    free_at: Mutex<Instant>,
}

impl Pace {
    pub fn new(rate: u64) -> Self {
        Self { rate, free_at: Mutex::new(Instant::now()) }
    }

    /// In the order of arrival. Idle time earns nothing, so there is no burst after it.
    pub async fn admit(&self, bytes: usize) {
        if self.rate == 0 {
            return;
        }
        let turn = {
            let mut free_at = self.free_at.lock();
            let turn = Instant::now().max(*free_at);
            *free_at = turn + Duration::from_secs_f64(bytes as f64 / self.rate as f64);
            turn
        };
        tokio::time::sleep_until(turn).await;
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn uploads_share_the_rate_and_save_nothing_up() {
        for (rate, expected) in [(1000, [0, 500, 1000, 1500]), (0, [0; 4])] {
            let pace = Pace::new(rate);
            tokio::time::sleep(Duration::from_secs(60)).await;
            let start = Instant::now();
            let admit = async |_| {
                pace.admit(500).await;
                start.elapsed().as_millis()
            };
            assert_eq!(join_all((0..4).map(admit)).await, expected);
        }
    }
}
