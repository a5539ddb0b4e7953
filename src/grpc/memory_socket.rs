//! Passes the sidecar's shared memory to the plugin, on a second Unix socket beside the gRPC one.
//!
//! The socket sends one byte with a read-only file descriptor attached, and then stays open, so that the plugin learns
//! when the sidecar ends. It has the permissions of the gRPC socket, whose callers may read every segment anyway.

use std::{
    io::{self, IoSlice},
    mem::MaybeUninit,
    path::Path,
};

use coldlog_common::{error::Result, shared_memory::SharedMemory};
use coldlog_core::throttled_log::warn_throttled;
use coldlog_format::segment::BlockBuffer;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tokio::{
    io::{AsyncReadExt, Interest},
    net::UnixStream,
    task::JoinSet,
};

use super::{
    accept::ACCEPT_ERROR_BACKOFF,
    listen::{Listener, Socket, bind_unix},
};

/// The text that is appended to the gRPC socket's path.
const PATH_SUFFIX: &str = ".mem";
/// A broker needs one connection. Further callers read through gRPC.
const MAX_CONNECTIONS: usize = 8;

/// The listening socket, and the memory that it offers.
pub struct MemorySocket {
    listener: Listener,
    memory: &'static SharedMemory,
}

impl MemorySocket {
    /// Binds the socket beside `grpc_socket`, and places the blocks of the memory cache in shared memory.
    pub async fn bind(grpc_socket: &Path, cache_bytes: u64) -> Result<Self> {
        let mut path = grpc_socket.as_os_str().to_owned();
        path.push(PATH_SUFFIX);
        let listener = bind_unix(path.into()).await?;
        Ok(Self { listener, memory: BlockBuffer::use_shared_memory(cache_bytes)? })
    }

    /// Offers the memory to each caller, until the returned future is dropped.
    pub async fn serve(self) {
        let mut connections = JoinSet::new();
        loop {
            let accepted = self.listener.accept().await;
            while connections.try_join_next().is_some() {}
            match accepted {
                Ok((Socket::Unix(stream), _)) if connections.len() < MAX_CONNECTIONS => {
                    connections.spawn(offer(stream, self.memory));
                }
                Ok((_, caller)) => warn_throttled(format_args!("refused {caller}: too many connections are open")),
                Err(error) => {
                    warn_throttled(format_args!("cannot accept a connection for shared memory: {error}"));
                    tokio::time::sleep(ACCEPT_ERROR_BACKOFF).await;
                }
            }
        }
    }
}

/// Sends the descriptor, and waits until the caller disconnects.
async fn offer(mut stream: UnixStream, memory: &SharedMemory) -> io::Result<()> {
    let send = || {
        let descriptors = [memory.descriptor()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attachments = SendAncillaryBuffer::new(&mut space);
        attachments.push(SendAncillaryMessage::ScmRights(&descriptors));
        Ok(sendmsg(&stream, &[IoSlice::new(&[0])], &mut attachments, SendFlags::empty())?)
    };
    stream.async_io(Interest::WRITABLE, send).await?;
    stream.read(&mut [0]).await.map(drop)
}
