//! An HTTP proxy in front of the store that counts requests, slows them and makes them fail.
//!
//! Headers pass unchanged, `Host` included, so signatures stay valid.

mod body;
mod connection;
mod fault;
mod request;
mod traffic;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{net::TcpListener, task::JoinSet, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use self::{connection::Connection, fault::Rule};
pub use self::{
    fault::{ERROR_DOCUMENT, Fault, Injection},
    request::{Matcher, Op, Request, any, on},
    traffic::Traffic,
};
use super::wait::until;

/// A running proxy. Dropping it stops the proxy.
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<ProxyState>,
    _server: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct ProxyState {
    store: String,
    rules: Mutex<Vec<Rule>>,
    bytes_per_second: Mutex<Option<f64>>,
    traffic: Mutex<Arc<Mutex<Traffic>>>,
}

impl Proxy {
    pub async fn start(store_endpoint: &str) -> Self {
        let store = store_endpoint.trim_start_matches("http://").into();
        let shared = Arc::new(ProxyState { store, ..Default::default() });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        Self {
            address,
            shared: shared.clone(),
            _server: AbortOnDropHandle::new(tokio::spawn(accept(listener, shared))),
        }
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Applies a fault to every matching request. Of several rules, the oldest wins.
    pub fn always(&self, matcher: impl Matcher, fault: Fault) -> Injection {
        self.inject(matcher, fault, usize::MAX)
    }

    /// Applies a fault to the first matching request.
    pub fn once(&self, matcher: impl Matcher, fault: Fault) -> Injection {
        self.inject(matcher, fault, 1)
    }

    fn inject(&self, matcher: impl Matcher, fault: Fault, most_hits: usize) -> Injection {
        let (rule, injection) = Rule::new(matcher, fault, most_hits);
        self.shared.rules.lock().push(rule);
        injection
    }

    /// Limits the bandwidth of each connection, in each direction.
    pub fn cap_bandwidth(&self, bytes_per_second: f64) {
        *self.shared.bytes_per_second.lock() = Some(bytes_per_second);
    }

    /// Simulates the latency and bandwidth between a cloud VM and its object store. The latency ends when the result is
    /// dropped.
    #[allow(dead_code, reason = "the benchmarks use it")]
    pub fn simulate_cloud_network(&self) -> Injection {
        self.cap_bandwidth(90e6);
        self.always(any(""), Fault::Delay(Duration::from_millis(30)))
    }

    /// Returns the requests that began since the last `reset_traffic`.
    pub fn traffic(&self) -> Traffic {
        self.shared.traffic.lock().lock().clone()
    }

    /// Clears the record of requests.
    pub fn reset_traffic(&self) {
        *self.shared.traffic.lock() = Arc::default();
    }

    /// Waits until no request is running and no new one starts, and returns the traffic. Use it to assert an upper
    /// bound on background requests.
    pub async fn settled_traffic(&self) -> Traffic {
        until("the store's traffic to stop", async || {
            let before = self.traffic();
            sleep(Duration::from_millis(200)).await;
            before.is_idle() && self.traffic().len() == before.len()
        })
        .await;
        self.traffic()
    }
}

async fn accept(listener: TcpListener, shared: Arc<ProxyState>) {
    let mut connections = JoinSet::new();
    loop {
        let (socket, _) = listener.accept().await.unwrap();
        connections.spawn(Connection::serve(socket, shared.clone()));
    }
}
