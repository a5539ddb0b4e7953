//! Replaces the mirror's HTTP client for fuzzing. It opens no socket, and answers every request with the same document.

use std::cell::RefCell;

use bytes::Bytes;
use coldlog_common::error::{Kind, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::settings::Login;

thread_local! {
    pub static DOCUMENT: RefCell<Value> = RefCell::default();
}

pub struct Http;

pub struct Reply {
    pub status: u16,
}

pub type Headers = Vec<(&'static str, String)>;

impl Http {
    pub fn new(_ca: Option<&str>) -> Result<Self> {
        Ok(Self)
    }

    pub fn send_with_retries(&self, _url: &str, _headers: &Headers, _body: Option<Bytes>) -> Result<Reply> {
        Ok(Reply { status: 200 })
    }
}

impl Reply {
    pub fn document(&self) -> Value {
        DOCUMENT.with_borrow(Clone::clone)
    }

    pub fn checked(self) -> Result<Self> {
        Ok(self)
    }

    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        serde_json::from_value(self.document())
            .map_err(|error| coldlog_common::error::Error::new(Kind::Unavailable, error))
    }
}

pub fn escape(text: &str) -> String {
    text.into()
}

pub fn basic_auth(_login: Option<&Login>) -> Headers {
    Headers::new()
}
