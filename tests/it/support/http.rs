//! Fetches a page.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::wait::bounded;

pub async fn get(address: &str, path: &str) -> String {
    let (status, body) = ask(address, path).await;
    assert_eq!(status, 200, "{body}");
    body
}

/// HTTP/1.0 has no chunks, so the body is all that follows the headers.
pub async fn ask(address: &str, path: &str) -> (u16, String) {
    let (mut connection, mut response) = (TcpStream::connect(address).await.unwrap(), String::new());
    connection.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes()).await.unwrap();
    bounded(path, connection.read_to_string(&mut response)).await.unwrap();
    (response.split(' ').nth(1).unwrap().parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
}
