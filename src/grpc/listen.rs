//! Parses the sidecar's listen address, and binds its TCP or Unix socket.

use std::{
    fmt, fs,
    io::{self, ErrorKind},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::PathBuf,
    str::FromStr,
};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use coldlog_core::auth::AccessConfig;
use rustix::fs::Mode;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixSocket, UnixStream};

const OWNER_AND_GROUP: u32 = 0o660;
const BACKLOG: u32 = 1024;

/// An address to listen on, written as `HOST:PORT` or `unix:PATH`.
#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Tcp(String),
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text.strip_prefix("unix:"), text.rsplit_once(':')) {
            (Some(path), _) if !path.is_empty() => {
                Ok(Self::Unix(std::path::absolute(path.strip_prefix("//").unwrap_or(path))?))
            }
            (None, Some((host, port))) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(Self::Tcp(text.into())),
            _ => bail!(Config, "the address should be HOST:PORT or unix:PATH"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => f.write_str(address),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

pub enum Socket {
    Tcp(TcpStream),
    Unix(UnixStream),
}

impl Listener {
    /// Accepts a connection, and returns it with a description of the caller for the log.
    pub async fn accept(&self) -> io::Result<(Socket, String)> {
        match self {
            Self::Tcp(listener) => {
                let (stream, address) = listener.accept().await?;
                stream.set_nodelay(true)?;
                Ok((Socket::Tcp(stream), address.to_string()))
            }
            Self::Unix(listener, SocketFile(path)) => {
                Ok((Socket::Unix(listener.accept().await?.0), format!("a caller on {}", path.display())))
            }
        }
    }
}

/// The path of a Unix socket, whose file is removed on drop.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _already_gone = fs::remove_file(&self.0);
    }
}

impl Address {
    /// Binds a listener. It also returns the bound address, which has the real port if port 0 was requested.
    pub async fn bind(&self, access: &AccessConfig, insecure: bool) -> Result<(Listener, Self)> {
        let bound = match self {
            Self::Tcp(address) => bind_tcp(address, access, insecure).await,
            Self::Unix(path) => bind_unix(path.clone()).await.map(|listener| (listener, self.clone())),
        };
        bound.context(format_args!("cannot listen on {self}")).map_err(|error| error.with_kind(Kind::Config))
    }
}

async fn bind_tcp(address: &str, access: &AccessConfig, insecure: bool) -> Result<(Listener, Address)> {
    let listener = access.bind(address, insecure).await?;
    let bound = Address::Tcp(listener.local_addr()?.to_string());
    Ok((Listener::Tcp(listener), bound))
}

pub(super) async fn bind_unix(path: PathBuf) -> Result<Listener> {
    // A socket file that refuses connections was left behind by a crash.
    if tokio::fs::symlink_metadata(&path).await.is_ok_and(|status| status.file_type().is_socket())
        && UnixStream::connect(&path).await.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    {
        tokio::fs::remove_file(&path).await?;
    }
    let socket = UnixSocket::new_stream()?;
    // On Linux, this call makes `bind` create the socket file with this mode, less the umask. Other systems ignore the
    // call. That is safe, because the mode is set again before `listen` lets anyone connect.
    let _linux_only = rustix::fs::fchmod(&socket, Mode::from_raw_mode(OWNER_AND_GROUP as _));
    socket.bind(&path)?;
    let file = SocketFile(path);
    tokio::fs::set_permissions(&file.0, fs::Permissions::from_mode(OWNER_AND_GROUP)).await?;
    Ok(Listener::Unix(socket.listen(BACKLOG)?, file))
}
