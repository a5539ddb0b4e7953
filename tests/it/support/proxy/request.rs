//! Classifies S3 requests, and matches them by operation and key.

use std::collections::HashMap;

use hyper::{HeaderMap, Method, Uri};

/// An S3 operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Get,
    Head,
    List,
    Put,
    Delete,
    CreateUpload,
    UploadPart,
    CompleteUpload,
    AbortUpload,
}

/// A request that reached the proxy.
#[derive(Clone, Debug)]
pub struct Request {
    pub op: Op,
    /// The object's key including the archive's prefix, or the prefix of a listing.
    pub key: String,
    pub query: HashMap<String, String>,
    pub headers: HeaderMap,
}

impl Request {
    pub fn parse(method: &Method, uri: &Uri, headers: &HeaderMap) -> Self {
        let query = uri.query().unwrap_or_default().as_bytes();
        let query: HashMap<_, _> = url::form_urlencoded::parse(query).into_owned().collect();
        let op = match (method.as_str(), query.contains_key("uploadId")) {
            ("GET", _) if query.contains_key("list-type") => Op::List,
            ("GET", _) => Op::Get,
            ("HEAD", _) => Op::Head,
            ("PUT", false) => Op::Put,
            ("PUT", true) => Op::UploadPart,
            ("POST", false) if query.contains_key("uploads") => Op::CreateUpload,
            ("POST", true) => Op::CompleteUpload,
            ("DELETE", true) => Op::AbortUpload,
            // The remaining requests are DELETE and the POST of a bulk delete.
            _ => Op::Delete,
        };
        let after_bucket = uri.path().splitn(3, '/').nth(2).unwrap_or_default();
        let key = query.get("prefix").map_or(after_bucket, String::as_str).into();
        Self { op, key, query, headers: headers.clone() }
    }
}

pub trait Matcher: Fn(&Request) -> bool + Send + 'static {}

impl<F: Fn(&Request) -> bool + Send + 'static> Matcher for F {}

/// Matches one kind of request for keys that contain `part`.
pub fn on(op: Op, part: &str) -> impl Matcher + use<> {
    let part = part.to_owned();
    move |request: &Request| request.op == op && request.key.contains(&part)
}

/// Matches every kind of request for keys that contain `part`.
pub fn any(part: &str) -> impl Matcher + use<> {
    let part = part.to_owned();
    move |request: &Request| request.key.contains(&part)
}
