//! Serves a client's connection: the TLS handshake, the loop over its frames, and the limits on their size and timing.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    memory_budget::{MemoryBudget, Reservation},
    runtime::with_timeout,
};
use coldlog_core::{auth::ConnectionSlot, config::Config};
use kafka_protocol::messages::ApiKey;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader},
    net::TcpStream,
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::{
    dispatch::{Dispatcher, Session},
    login::Login,
    metrics::{RefusalCause, ReplayMetrics},
    requests::{Request, api_versions, memory_needed},
    wire::Reply,
};

/// The largest frame after a login. It is four times a producer's default request limit, so that a producer gets an
/// error response and not a closed socket.
const MAX_FRAME_BYTES: usize = 4 << 20;
/// The largest frame that is allowed before a login.
const MAX_LOGIN_FRAME_BYTES: usize = 16 << 10;
/// Requests that need up to this much memory bypass the budget, because the connection limit bounds their total.
const SMALL_REQUEST_BYTES: usize = 64 << 10;
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the rest of a frame may take after its length prefix, including any wait for memory.
const FRAME_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a connection may be idle. This is a broker's default; clients close an idle connection after nine minutes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a client may leave a reply unread while other requests wait for the memory that the reply holds. After this
/// time the connection is closed. A consumer reads its socket only while it polls, so a slow consumer has to reconnect
/// and fetch again.
const CONTENDED_WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;

/// Authenticates connections and passes their requests to the dispatcher. All connections share one.
pub struct ConnectionServer {
    /// Returns the configuration in force, which a reload can replace between two requests.
    pub current_config: Box<dyn Fn() -> Arc<Config> + Send + Sync>,
    pub allows_anonymous: bool,
    pub dispatcher: Dispatcher,
    /// The budget for requests that need more than `SMALL_REQUEST_BYTES`, and for their responses.
    pub request_memory: Arc<MemoryBudget>,
    /// The budget for the record batches in fetch replies.
    pub reply_memory: Arc<MemoryBudget>,
    pub metrics: Arc<ReplayMetrics>,
}

impl ConnectionServer {
    /// Serves a connection until it closes, and logs why it did.
    pub async fn serve(self: Arc<Self>, stream: TcpStream, peer: SocketAddr, slot: ConnectionSlot) {
        let result = tokio::select! {
            result = self.handshake_and_serve(stream, peer, &slot) => result,
            () = slot.evicted() => Err(Error::new(
                Kind::Busy,
                "the --max-connections limit is reached, and this client had made no authorized request yet",
            )),
        };
        let Err(error) = result else { return };
        let cause = match error.kind {
            Kind::Denied => RefusalCause::Login,
            Kind::Invalid => RefusalCause::Malformed,
            Kind::Busy => RefusalCause::Limit,
            _ => return tracing::debug!(%peer, %error, "a connection has ended"),
        };
        self.metrics.refuse(cause, format_args!("closed the connection from {peer}: {error}"));
    }

    async fn handshake_and_serve(&self, stream: TcpStream, peer: SocketAddr, slot: &ConnectionSlot) -> Result<()> {
        stream.set_nodelay(true)?;
        let config = (self.current_config)();
        let Some(tls) = &config.access.tls else {
            return self.serve_requests(stream, Login::plaintext(), self.dispatcher.new_session(peer), slot).await;
        };
        let handshake = async {
            let mut first = [0];
            if stream.peek(&mut first).await? == 0 {
                bail!(Unavailable, "the client closed the connection without sending anything");
            }
            if first != [TLS_HANDSHAKE] {
                bail!(Denied, "the client does not use TLS, but the endpoint has [tls]");
            }
            tls.accept(stream, &[])
                .await
                .map_err(|error| Error::new(Kind::Denied, format!("the TLS handshake failed: {error}")))
        };
        let (stream, certificate) = with_timeout(LOGIN_TIMEOUT, handshake).await?;
        self.serve_requests(stream, Login::over_tls(certificate), self.dispatcher.new_session(peer), slot).await
    }

    async fn serve_requests(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        mut login: Login,
        mut session: Session,
        slot: &ConnectionSlot,
    ) -> Result<()> {
        let mut stream = BufReader::with_capacity(1024, stream);
        let login_deadline = Instant::now() + LOGIN_TIMEOUT;
        loop {
            let is_logged_in = login.permissions((self.current_config)(), self.allows_anonymous).is_ok();
            let deadline = if is_logged_in { Instant::now() + IDLE_TIMEOUT } else { login_deadline };
            let Ok(size) = timeout_at(deadline, stream.read_u32()).await else { return Ok(()) };
            let (frame, mut reservation) =
                with_timeout(FRAME_TIMEOUT, self.read_frame(&mut stream, size?, is_logged_in)).await?;
            let reply = if login.expects_raw_frame() {
                Reply::raw(login.handle_sasl_message(&(self.current_config)().access, frame).await?)
            } else {
                let request = Request::parse(frame)?;
                self.metrics.count_request(request.api_name);
                if request.waits_for_other_clients() {
                    reservation = Reservation::default();
                }
                if request.can_have_large_response() {
                    self.respond_within_budget(request, &mut login, &mut session, slot, &mut reservation).await?
                } else {
                    let can_wait_long = request.can_wait_long();
                    tokio::select! {
                        biased;
                        reply = self.respond(request, &mut login, &mut session, slot) => reply?,
                        () = wait_for_close(&mut stream), if can_wait_long => return Ok(()),
                    }
                }
            };
            let held_budgets = [
                (reservation.bytes() > 0).then_some(&*self.request_memory),
                reply.reservation.is_some().then_some(&*self.reply_memory),
            ];
            reply.send(&mut stream, || write_timeout(held_budgets)).await?;
            login.check_not_failed()?;
        }
    }

    /// Handles the requests that need no login, and dispatches the others. An error closes the connection.
    async fn respond(
        &self,
        mut request: Request,
        login: &mut Login,
        session: &mut Session,
        slot: &ConnectionSlot,
    ) -> Result<Reply> {
        let config = (self.current_config)();
        let version = request.version();
        match request.api {
            ApiKey::ApiVersions => request.reply(api_versions(version >= 0)),
            ApiKey::SaslHandshake => {
                let body = request.body()?;
                request.reply(login.sasl_handshake(&config.access, body, version))
            }
            ApiKey::SaslAuthenticate => {
                let body = request.body()?;
                request.reply(login.sasl_authenticate(&config.access, body).await)
            }
            _ => {
                let permissions = login.permissions(config, self.allows_anonymous)?;
                // The client is authorized, so a newer connection may no longer evict this one at the connection limit.
                slot.protect();
                self.dispatcher.dispatch(request, &permissions, session).await
            }
        }
    }

    /// Answers a request whose response can be far larger than itself, and adds the response to the request's reservation.
    async fn respond_within_budget(
        &self,
        request: Request,
        login: &mut Login,
        session: &mut Session,
        slot: &ConnectionSlot,
        reservation: &mut Reservation,
    ) -> Result<Reply> {
        let reply = self.respond(request.clone(), login, session, slot).await?;
        let size = reply.encoded_bytes();
        let held = reservation.bytes();
        if size <= held.max(SMALL_REQUEST_BYTES) || self.request_memory.try_grow(reservation, size - held) {
            return Ok(reply);
        }
        // The response cannot stay in memory during the wait, so it is built again afterwards.
        drop((reply, std::mem::take(reservation)));
        let Ok(reserved) = timeout(FRAME_TIMEOUT, self.request_memory.reserve(size)).await else {
            bail!(Busy, "other requests held the memory for a response of {size} bytes, so the client has to retry");
        };
        *reservation = reserved;
        self.respond(request, login, session, slot).await
    }

    /// Reads the `size` bytes that follow a frame's length prefix.
    async fn read_frame(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        size: u32,
        is_logged_in: bool,
    ) -> Result<(Bytes, Reservation)> {
        let max_bytes = if is_logged_in { MAX_FRAME_BYTES } else { MAX_LOGIN_FRAME_BYTES };
        let size = match size.to_be_bytes() {
            [TLS_HANDSHAKE, 3, ..] => bail!(Invalid, "the client uses TLS, but the endpoint has no [tls]"),
            _ if size as usize > max_bytes => {
                bail!(Invalid, "a frame of {size} bytes is over the limit of {max_bytes}")
            }
            _ => size as usize,
        };
        let mut api_key = [0; 2];
        let start = size.min(api_key.len());
        stream.read_exact(&mut api_key[..start]).await?;
        let needed = memory_needed(i16::from_be_bytes(api_key), size);
        // No request with an array is decoded before a login.
        let is_charged = is_logged_in && needed > SMALL_REQUEST_BYTES;
        let reservation = if is_charged { self.request_memory.reserve(needed).await } else { Reservation::default() };
        let mut frame = vec![0; size];
        frame[..start].copy_from_slice(&api_key[..start]);
        stream.read_exact(&mut frame[start..]).await?;
        Ok((frame.into(), reservation))
    }
}

/// Completes when a blocked write has waited too long, with the error that closes the connection.
async fn write_timeout(held_budgets: [Option<&MemoryBudget>; 2]) -> Error {
    let started = Instant::now();
    while started.elapsed() < IDLE_TIMEOUT {
        sleep(CONTENDED_WRITE_TIMEOUT).await;
        if held_budgets.into_iter().flatten().any(MemoryBudget::has_waiters) {
            return Error::new(Kind::Busy, "the client is not reading its reply, and others need the memory");
        }
    }
    Error::new(Kind::TimedOut, "the client is not reading its reply")
}

/// Completes when the client closes the connection. It never completes if the client has sent another request.
async fn wait_for_close(stream: &mut BufReader<impl AsyncRead + Unpin>) {
    if stream.fill_buf().await.is_ok_and(|next_request| !next_request.is_empty()) {
        std::future::pending().await
    }
}
