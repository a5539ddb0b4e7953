//! Turns sockets into connections that are ready for HTTP/2. Each handshake has its own task and a deadline.

use std::{
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use coldlog_core::{
    auth::{Connections, PeerCertificate, Seat, complain},
    node::Node,
};
use futures::{Stream, stream};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    task::JoinSet,
};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tonic::transport::server::Connected;

use super::listen::{Listener, Socket};

/// Leaves most of the usual 1024 file descriptors to stores and segments.
const MAX_CONNECTIONS: usize = 256;
const HANDSHAKE_WITHIN: Duration = Duration::from_secs(10);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// A client's first bytes. The HTTP/2 server would wait for them for ever, and pings only afterwards.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub enum Link {
    Unix,
    Plain,
    Tls(Option<PeerCertificate>),
}

/// The other end of a connection.
pub struct Peer {
    pub address: String,
    pub link: Link,
    pub seat: Seat,
}

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub struct Connection {
    io: Box<dyn Io>,
    /// Read from `io`, and still owed to the server.
    preface: &'static [u8],
    seat_lost: Pin<Box<WaitForCancellationFutureOwned>>,
    peer: Arc<Peer>,
}

pub fn connections(listener: Listener, node: Arc<Node>) -> impl Stream<Item = io::Result<Connection>> {
    let acceptor =
        Acceptor { listener, node, connections: Connections::new(MAX_CONNECTIONS), handshakes: JoinSet::new() };
    stream::unfold(acceptor, |mut acceptor| async move { Some((Ok(acceptor.next().await), acceptor)) })
}

struct Acceptor {
    listener: Listener,
    node: Arc<Node>,
    connections: Connections,
    handshakes: JoinSet<Option<Connection>>,
}

impl Acceptor {
    async fn next(&mut self) -> Connection {
        loop {
            let accepted = tokio::select! {
                biased;
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok(Some(connection)) => return connection,
                    _ => continue,
                },
                accepted = self.listener.accept() => accepted,
            };
            match accepted {
                Ok((socket, address)) => match self.connections.admit() {
                    Some(seat) => drop(self.handshakes.spawn(greet(socket, address, seat, self.node.clone()))),
                    None => complain(format_args!("refused {address}: clients have too many connections open")),
                },
                Err(error) => {
                    complain(format_args!("cannot accept a connection: {error}"));
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }
}

async fn greet(socket: Socket, address: String, seat: Seat, node: Arc<Node>) -> Option<Connection> {
    let mut seat_lost = Box::pin(seat.lost());
    let greeted = tokio::select! {
        greeted = handshake(socket, &node) => greeted,
        () = tokio::time::sleep(HANDSHAKE_WITHIN) => Err(ErrorKind::TimedOut.into()),
        () = &mut seat_lost => Err(displaced()),
    };
    match greeted {
        Ok((io, link)) => {
            Some(Connection { io, preface: PREFACE, seat_lost, peer: Arc::new(Peer { address, link, seat }) })
        }
        // A probe that only sees whether the port is open.
        Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => None,
        Err(error) => {
            complain(format_args!("the handshake with {address} failed: {error}"));
            None
        }
    }
}

async fn handshake(socket: Socket, node: &Node) -> io::Result<(Box<dyn Io>, Link)> {
    let config = node.config();
    let (mut io, link): (Box<dyn Io>, _) = match (socket, &config.access.tls) {
        (Socket::Unix(stream), _) => (Box::new(stream), Link::Unix),
        (Socket::Tcp(stream), None) => (Box::new(stream), Link::Plain),
        (Socket::Tcp(stream), Some(tls)) => {
            let mut first = [0];
            if stream.peek(&mut first).await? == 1 && first[0] == PREFACE[0] {
                return Err(io::Error::other("the caller does not use TLS, and the sidecar has [tls]"));
            }
            let (stream, certificate) = tls.accept(stream, &[b"h2"]).await?;
            (Box::new(stream), Link::Tls(certificate))
        }
    };
    let mut preface = [0; PREFACE.len()];
    io.read_exact(&mut preface).await?;
    match preface {
        _ if preface == PREFACE => Ok((io, link)),
        [0x16, 0x03, ..] => Err(io::Error::other("the caller uses TLS, and this listener does not")),
        _ => Err(io::Error::other("the caller does not speak gRPC")),
    }
}

fn displaced() -> io::Error {
    io::Error::other("closed to make room for a newer connection")
}

impl Connection {
    fn io(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut dyn Io>> {
        match self.seat_lost.as_mut().poll(context) {
            Poll::Ready(()) => Err(displaced()),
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
