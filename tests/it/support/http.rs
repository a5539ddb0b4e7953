//! A minimal HTTP client for the status page, the metrics and the health checks.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::wait::with_timeout;

/// Returns the body of a page, and asserts that the status is 200.
pub async fn get(address: &str, path: &str) -> String {
    let (status, body) = get_with_status(address, path).await;
    assert_eq!(status, 200, "{body}");
    body
}

/// Returns the status and body of a page. It uses HTTP/1.0, which has no chunked encoding, so the body is everything
/// after the headers.
pub async fn get_with_status(address: &str, path: &str) -> (u16, String) {
    let mut connection = TcpStream::connect(address).await.unwrap();
    let mut response = String::new();
    connection.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes()).await.unwrap();
    with_timeout(path, connection.read_to_string(&mut response)).await.unwrap();
    (response.split(' ').nth(1).unwrap().parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
}
