//! Where the sidecar listens.

use std::{
    fmt, fs,
    io::ErrorKind,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::PathBuf,
    str::FromStr,
};

use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::server::TcpIncoming;

use crate::error::{About, Error, Kind, Result, bail};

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
            _ => bail!(Config, "it should be HOST:PORT or unix:PATH"),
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
    Tcp(TcpIncoming),
    Unix(UnixListenerStream, SocketFile),
}

/// Removed when dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _already_gone = fs::remove_file(&self.0);
    }
}

impl Address {
    /// Gives the address that was bound too, since the port may have been 0.
    pub async fn bind(&self) -> Result<(Listener, Self)> {
        let bound = match self {
            Self::Tcp(address) => bind_tcp(address).await,
            Self::Unix(path) => bind_unix(path.clone()).await.map(|listener| (listener, self.clone())),
        };
        bound.about(format_args!("cannot listen on {self}")).map_err(|error| error.recast(Kind::Config))
    }
}

async fn bind_tcp(address: &str) -> Result<(Listener, Address)> {
    let listener = TcpListener::bind(address).await?;
    let bound = Address::Tcp(listener.local_addr()?.to_string());
    Ok((Listener::Tcp(TcpIncoming::from(listener).with_nodelay(Some(true))), bound))
}

async fn bind_unix(path: PathBuf) -> Result<Listener> {
    // A socket that nobody answers on was left by a crash.
    if tokio::fs::symlink_metadata(&path).await.is_ok_and(|status| status.file_type().is_socket())
        && UnixStream::connect(&path).await.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    {
        tokio::fs::remove_file(&path).await?;
    }
    let listener = UnixListener::bind(&path)?;
    tokio::fs::set_permissions(&path, fs::Permissions::from_mode(0o660)).await?;
    Ok(Listener::Unix(UnixListenerStream::new(listener), SocketFile(path)))
}
