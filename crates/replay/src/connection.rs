//! One client's connection: its frames, and the limits on them.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use coldlog_common::{
    error::{Error, Kind, Result, bail},
    runtime::within,
};
use coldlog_core::auth::Seat;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader},
    net::TcpStream,
    time::{Instant, sleep, timeout_at},
};

use super::{Endpoint, fetch::Fetcher, login::Login, metrics::Refusal, requests::Request, room::Space};

/// Four times a producer's usual limit, so that it is told why it is refused.
const MAX_FRAME: usize = 4 << 20;
/// The limit on connections bounds these. A client that has not logged in may send no larger one.
const SMALL_FRAME: usize = 16 << 10;
const LOGIN_WITHIN: Duration = Duration::from_secs(10);
const FRAME_WITHIN: Duration = Duration::from_secs(30);
/// As on a broker. Clients close theirs after nine.
const IDLE_LIMIT: Duration = Duration::from_secs(600);
/// A consumer reads only while it polls. If its unread reply keeps others waiting, it has to connect and ask again.
const STALL_LIMIT_WHEN_FULL: Duration = Duration::from_secs(2);
const TLS_HANDSHAKE: u8 = 0x16;

/// What a connection's requests share.
pub struct Session {
    pub endpoint: Arc<Endpoint>,
    pub peer: SocketAddr,
    pub login: Login,
    pub fetcher: Fetcher,
    pub seat: Seat,
    pub opened: Instant,
}

pub async fn serve(endpoint: Arc<Endpoint>, stream: TcpStream, peer: SocketAddr, seat: Seat) {
    let seat_lost = seat.lost();
    let ended = tokio::select! {
        ended = greet(endpoint.clone(), stream, peer, seat) => ended,
        () = seat_lost => Err(Error::new(Kind::Busy, "--max-connections are open, and it had asked for nothing")),
    };
    let Err(error) = ended else { return };
    let cause = match error.kind {
        Kind::Denied => Refusal::Login,
        Kind::Invalid => Refusal::Malformed,
        Kind::Busy => Refusal::Limit,
        _ => return tracing::debug!(%peer, %error, "a connection has ended"),
    };
    endpoint.metrics.refuse(cause, format_args!("closed the connection of {peer}: {error}"));
}

async fn greet(endpoint: Arc<Endpoint>, stream: TcpStream, peer: SocketAddr, seat: Seat) -> Result<()> {
    stream.set_nodelay(true)?;
    let config = endpoint.node.config();
    let session = |login| Session { endpoint, peer, login, fetcher: Fetcher::new(), seat, opened: Instant::now() };
    let Some(tls) = &config.access.tls else { return session(Login::plaintext()).converse(stream).await };
    let handshake = async {
        let mut first = [0];
        if stream.peek(&mut first).await? == 0 {
            bail!(Unavailable, "it only probed the port");
        }
        if first != [TLS_HANDSHAKE] {
            bail!(Denied, "it does not use TLS, and the endpoint has [tls]");
        }
        tls.accept(stream, &[])
            .await
            .map_err(|error| Error::new(Kind::Denied, format!("the handshake failed: {error}")))
    };
    let (stream, certificate) = within(LOGIN_WITHIN, handshake).await?;
    session(Login::over_tls(certificate)).converse(stream).await
}

impl Session {
    async fn converse(mut self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
        let mut stream = BufReader::with_capacity(1024, stream);
        let login_by = Instant::now() + LOGIN_WITHIN;
        let endpoint = self.endpoint.clone();
        loop {
            let is_known = self.login.permit(endpoint.node.config(), endpoint.settings.allows_anonymous).is_ok();
            let (deadline, most) =
                if is_known { (Instant::now() + IDLE_LIMIT, MAX_FRAME) } else { (login_by, SMALL_FRAME) };
            let Ok(size) = timeout_at(deadline, stream.read_u32()).await else { return Ok(()) };
            let (frame, space) = within(FRAME_WITHIN, read_frame(&endpoint, &mut stream, size?, most)).await?;
            let reply = if self.login.expects_bare_frame() {
                self.log_in_bare(frame).await?
            } else {
                let request = Request::parse(frame, space)?;
                let can_wait_long = request.can_wait_long();
                tokio::select! {
                    biased;
                    reply = self.answer(request) => reply?,
                    () = closed(&mut stream), if can_wait_long => return Ok(()),
                }
            };
            let holds_room = reply.space.is_some();
            reply.send(&mut stream, || stalled(&endpoint, holds_room)).await?;
            self.login.check_not_failed()?;
        }
    }
}

async fn read_frame(
    endpoint: &Endpoint,
    stream: &mut (impl AsyncRead + Unpin),
    size: u32,
    most: usize,
) -> Result<(Bytes, Space)> {
    let size = match size.to_be_bytes() {
        [TLS_HANDSHAKE, 3, ..] => bail!(Invalid, "it uses TLS, and the endpoint has no [tls]"),
        _ if size as usize > most => bail!(Invalid, "a frame of {size} bytes is over the limit of {most}"),
        _ => size as usize,
    };
    let space = if size > SMALL_FRAME { endpoint.request_room.take(size).await } else { Space::default() };
    let mut frame = vec![0; size];
    stream.read_exact(&mut frame).await?;
    Ok((frame.into(), space))
}

async fn closed(stream: &mut BufReader<impl AsyncRead + Unpin>) {
    if stream.fill_buf().await.is_ok_and(|next_request| !next_request.is_empty()) {
        std::future::pending().await
    }
}

async fn stalled(endpoint: &Endpoint, holds_room: bool) -> Error {
    let began = Instant::now();
    while began.elapsed() < IDLE_LIMIT {
        sleep(STALL_LIMIT_WHEN_FULL).await;
        if holds_room && endpoint.reply_room.is_wanted() {
            return Error::new(Kind::Busy, "it does not read its reply, and others wait for the memory");
        }
    }
    Error::new(Kind::TimedOut, "it does not read its reply")
}
