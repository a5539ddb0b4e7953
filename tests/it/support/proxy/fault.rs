//! The faults that the proxy can inject, and the rules that select requests for them.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio_util::sync::{CancellationToken, DropGuard};

use super::request::{Matcher, Request};
use crate::support::wait::{abandon, until};

/// A way in which the proxy delays or breaks a request.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Delay(Duration),
    /// The request waits until the rule is lifted. It then reaches the store even if its sender has gone.
    Hold,
    /// The proxy reads the whole request and never answers. The store does not see the request.
    Hang,
    /// The proxy stops reading the request partway through its body.
    HangInRequest,
    /// The proxy answers with this status and body. The store does not see the request.
    Reply(u16, &'static str),
    /// The store executes the request, and the proxy closes the connection without a reply.
    DropReply,
    /// The proxy sends half of the reply's body, and then hangs.
    HangInReply,
    /// The proxy sends half of the reply's body, and then closes the connection.
    CutReply,
}

pub const ERROR_DOCUMENT: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
    <Error><Code>InternalError</Code><Message>the proxy made this fail</Message></Error>";

impl Fault {
    pub const ERROR: Self = Self::Reply(500, ERROR_DOCUMENT);
}

pub(super) struct Rule {
    matcher: Box<dyn Matcher>,
    fault: Fault,
    most_hits: usize,
    hits: Arc<AtomicUsize>,
    lifted: CancellationToken,
}

impl Rule {
    pub fn new(matcher: impl Matcher, fault: Fault, most_hits: usize) -> (Self, Injection) {
        let hits = Arc::<AtomicUsize>::default();
        let lifted = CancellationToken::new();
        let injection = Injection { fault, hits: hits.clone(), _lift: lifted.clone().drop_guard() };
        (Self { matcher: Box::new(matcher), fault, most_hits, hits, lifted }, injection)
    }

    /// Returns the fault to apply to this request, if any, and a token that is cancelled when the rule is lifted.
    pub fn hit(&mut self, request: &Request) -> Option<(Fault, CancellationToken)> {
        let applies = !self.lifted.is_cancelled() && self.hits.load(SeqCst) < self.most_hits && (self.matcher)(request);
        applies.then(|| {
            self.hits.fetch_add(1, SeqCst);
            (self.fault, self.lifted.clone())
        })
    }
}

/// The handle of an active fault rule. Dropping it lifts the rule.
#[must_use]
pub struct Injection {
    fault: Fault,
    hits: Arc<AtomicUsize>,
    _lift: DropGuard,
}

impl Injection {
    /// Returns the number of requests that the fault was applied to.
    pub fn hits(&self) -> usize {
        self.hits.load(SeqCst)
    }

    pub async fn await_hits(&self, count: usize) {
        until(&format!("{count} requests to hit {:?}", self.fault), async || self.hits() >= count).await
    }

    /// Runs `call` until it hits the fault, runs `meanwhile`, and then lifts the fault and lets the call finish.
    pub async fn interpose<T>(self, call: impl Future<Output = T>, meanwhile: impl Future<Output = ()>) -> T {
        let mut call = pin!(call);
        abandon(&mut call, async {
            self.await_hits(1).await;
            meanwhile.await
        })
        .await;
        self.lift();
        call.await
    }

    /// Ends the fault and releases any held requests. Panics if no request hit the fault, because the test would then
    /// have tested nothing.
    #[track_caller]
    pub fn lift(self) {
        assert!(self.hits() > 0, "no request hit {:?}", self.fault);
    }
}
