//! Records the requests that passed through the proxy.

use std::sync::Arc;

use parking_lot::Mutex;

use super::request::Request;

/// One request, and the number of body bytes sent in each direction.
#[derive(Clone)]
pub struct Exchange {
    pub request: Request,
    pub request_bytes: usize,
    pub reply_bytes: usize,
    /// The number of exchanges that had begun when this one ended, or `None` while it is running.
    ended_at: Option<usize>,
}

/// Exchanges in the order in which they began.
#[derive(Clone, Default)]
pub struct Traffic(Vec<Exchange>);

impl Traffic {
    pub fn matching(&self, matcher: impl Fn(&Request) -> bool) -> impl Iterator<Item = &Exchange> {
        self.0.iter().filter(move |exchange| matcher(&exchange.request))
    }

    pub fn count(&self, matcher: impl Fn(&Request) -> bool) -> usize {
        self.matching(matcher).count()
    }

    pub fn uploaded(&self, matcher: impl Fn(&Request) -> bool) -> usize {
        self.matching(matcher).map(|exchange| exchange.request_bytes).sum()
    }

    pub fn downloaded(&self, matcher: impl Fn(&Request) -> bool) -> usize {
        self.matching(matcher).map(|exchange| exchange.reply_bytes).sum()
    }

    /// Returns the largest number of matching requests that ran at the same time.
    pub fn max_concurrent(&self, matcher: impl Fn(&Request) -> bool) -> usize {
        let running_at = |now: usize| {
            let begun = self.0[..=now].iter().filter(|exchange| matcher(&exchange.request));
            begun.filter(|exchange| exchange.ended_at.is_none_or(|ended_at| ended_at > now)).count()
        };
        (0..self.0.len()).map(running_at).max().unwrap_or(0)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.0.iter().all(|exchange| exchange.ended_at.is_some())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}

/// The handle of a running exchange. Dropping it records that the exchange has ended.
pub(super) struct Entry {
    traffic: Arc<Mutex<Traffic>>,
    index: usize,
}

impl Entry {
    pub fn begin(traffic: Arc<Mutex<Traffic>>, request: Request) -> Self {
        let index = {
            let Traffic(exchanges) = &mut *traffic.lock();
            exchanges.push(Exchange { request, request_bytes: 0, reply_bytes: 0, ended_at: None });
            exchanges.len() - 1
        };
        Self { traffic, index }
    }

    pub fn update(&self, change: impl FnOnce(&mut Exchange)) {
        change(&mut self.traffic.lock().0[self.index]);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Traffic(exchanges) = &mut *self.traffic.lock();
        exchanges[self.index].ended_at = Some(exchanges.len());
    }
}
