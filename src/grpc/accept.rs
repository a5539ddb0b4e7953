//! Accepts sockets and prepares them for HTTP/2. Each handshake runs in its own task, with a timeout.

use std::{
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use coldlog_core::{
    auth::{ConnectionLimiter, ConnectionSlot, PeerCertificate},
    node::Node,
    throttled_log::warn_throttled,
};
use futures::{Stream, stream};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    task::JoinSet,
};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tonic::transport::server::Connected;

use super::listen::{Listener, Socket};

/// This limit leaves most of the usual 1024 file descriptors for stores and segment files.
const MAX_CONNECTIONS: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
pub(super) const ACCEPT_ERROR_BACKOFF: Duration = Duration::from_millis(100);
/// The first bytes that every HTTP/2 client sends. This module reads them during the handshake, which has a timeout.
/// The HTTP/2 server would wait for them forever, because its keepalive pings start only after the preface.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// The way in which a caller is connected.
pub enum Transport {
    Unix,
    Plain,
    Tls(Option<PeerCertificate>),
}

/// The other end of a connection.
pub struct Peer {
    pub address: String,
    pub transport: Transport,
    pub slot: ConnectionSlot,
}

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A connection that has completed its handshake. Its I/O fails if a newer connection evicts it.
pub struct Connection {
    io: Box<dyn Io>,
    /// The part of the preface that was read from `io` and must still be passed to the HTTP/2 server.
    preface: &'static [u8],
    evicted: Pin<Box<WaitForCancellationFutureOwned>>,
    peer: Arc<Peer>,
}

/// Returns the endless stream of connections that complete their handshake.
pub fn connections(listener: Listener, node: Arc<Node>) -> impl Stream<Item = io::Result<Connection>> {
    let acceptor =
        Acceptor { listener, node, connections: ConnectionLimiter::new(MAX_CONNECTIONS), handshakes: JoinSet::new() };
    stream::unfold(acceptor, |mut acceptor| async move { Some((Ok(acceptor.next().await), acceptor)) })
}

struct Acceptor {
    listener: Listener,
    node: Arc<Node>,
    connections: ConnectionLimiter,
    handshakes: JoinSet<Option<Connection>>,
}

impl Acceptor {
    async fn next(&mut self) -> Connection {
        loop {
            let accepted = tokio::select! {
                biased;
                Some(finished) = self.handshakes.join_next() => match finished {
                    Ok(Some(connection)) => return connection,
                    _ => continue,
                },
                accepted = self.listener.accept() => accepted,
            };
            match accepted {
                Ok((socket, address)) => match self.connections.admit() {
                    Some(slot) => {
                        drop(self.handshakes.spawn(open_connection(socket, address, slot, self.node.clone())))
                    }
                    None => warn_throttled(format_args!("refused {address}: clients have too many connections open")),
                },
                Err(error) => {
                    warn_throttled(format_args!("cannot accept a connection: {error}"));
                    tokio::time::sleep(ACCEPT_ERROR_BACKOFF).await;
                }
            }
        }
    }
}

async fn open_connection(socket: Socket, address: String, slot: ConnectionSlot, node: Arc<Node>) -> Option<Connection> {
    let mut evicted = Box::pin(slot.evicted());
    let result = tokio::select! {
        result = handshake(socket, &node) => result,
        () = tokio::time::sleep(HANDSHAKE_TIMEOUT) => Err(ErrorKind::TimedOut.into()),
        () = &mut evicted => Err(eviction_error()),
    };
    match result {
        Ok((io, transport)) => {
            Some(Connection { io, preface: PREFACE, evicted, peer: Arc::new(Peer { address, transport, slot }) })
        }
        // A TCP health check connects and closes at once, which is not worth a log line.
        Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => None,
        Err(error) => {
            warn_throttled(format_args!("the handshake with {address} failed: {error}"));
            None
        }
    }
}

async fn handshake(socket: Socket, node: &Node) -> io::Result<(Box<dyn Io>, Transport)> {
    let config = node.config();
    let (mut io, transport): (Box<dyn Io>, _) = match (socket, &config.access.tls) {
        (Socket::Unix(stream), _) => (Box::new(stream), Transport::Unix),
        (Socket::Tcp(stream), None) => (Box::new(stream), Transport::Plain),
        (Socket::Tcp(stream), Some(tls)) => {
            let mut first = [0];
            if stream.peek(&mut first).await? == 1 && first[0] == PREFACE[0] {
                return Err(io::Error::other("the caller does not use TLS, but the sidecar has [tls]"));
            }
            let (stream, certificate) = tls.accept(stream, &[b"h2"]).await?;
            (Box::new(stream), Transport::Tls(certificate))
        }
    };
    let mut preface = [0; PREFACE.len()];
    io.read_exact(&mut preface).await?;
    match preface {
        _ if preface == PREFACE => Ok((io, transport)),
        [0x16, 0x03, ..] => Err(io::Error::other("the caller uses TLS, but this listener does not")),
        _ => Err(io::Error::other("the caller does not speak gRPC")),
    }
}

fn eviction_error() -> io::Error {
    io::Error::other("the connection limit is reached, so this connection was closed in favour of a newer one")
}

impl Connection {
    fn io(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut dyn Io>> {
        match self.evicted.as_mut().poll(context) {
            Poll::Ready(()) => Err(eviction_error()),
            Poll::Pending => Ok(Pin::new(&mut *self.io)),
        }
    }
}

impl Connected for Connection {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.preface.is_empty() {
            return self.io(context)?.poll_read(context, into);
        }
        Pin::new(&mut self.preface).poll_read(context, into)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.io(context)?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.io(context)?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io(context)?.poll_shutdown(context)
    }
}
