//! Wraps and unwraps the data key in a `.meta` object.
//!
//! Each encrypted segment has a random data key, which is stored wrapped by one of the operator's named keys.

use std::{collections::BTreeMap, fmt};

use aws_lc_rs::{
    hmac,
    key_wrap::{AES_256, AesKek, KeyWrap},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use coldlog_common::error::{Error, Kind, Result, bail};
use zeroize::Zeroizing;

use super::proto::WrappedKey;

pub const KEY_BYTES: usize = 32;

/// A 256-bit key. `Debug` hides its bytes, and they are zeroed on drop.
#[derive(Clone, PartialEq)]
pub struct SecretKey(pub(super) Zeroizing<[u8; KEY_BYTES]>);

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretKey")
    }
}

impl SecretKey {
    /// Parses a key of 32 bytes in base64.
    pub fn from_base64(text: &str) -> Result<Self> {
        let bytes = Zeroizing::new(STANDARD.decode(text).unwrap_or_default());
        match bytes[..].try_into() {
            Ok(key) => Ok(Self(Zeroizing::new(key))),
            Err(_) => bail!(Config, "the key should be 32 random bytes in base64, as `openssl rand -base64 32` prints"),
        }
    }

    /// Returns 16 hex digits that identify the key without revealing anything about it.
    pub fn fingerprint(&self) -> String {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0[..]), b"coldlog key fingerprint");
        hex::encode(&tag.as_ref()[..8])
    }

    pub(super) fn random() -> Result<Self> {
        let mut key = Zeroizing::new([0; KEY_BYTES]);
        aws_lc_rs::rand::fill(&mut key[..]).map_err(library_failed)?;
        Ok(Self(key))
    }

    fn unwrap(&self, wrapped: &[u8]) -> Option<Self> {
        let mut key = Zeroizing::new([0; KEY_BYTES]);
        let length = AesKek::new(&AES_256, &self.0[..]).ok()?.unwrap(wrapped, &mut key[..]).ok()?.len();
        (length == KEY_BYTES).then_some(Self(key))
    }
}

pub(super) fn library_failed(_: aws_lc_rs::error::Unspecified) -> Error {
    Error::new(Kind::Unavailable, "the cryptography library failed")
}

/// The operator's keys, by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Keyring(pub BTreeMap<String, SecretKey>);

impl Keyring {
    /// Wraps a data key with the named key. AES-KW needs no nonce, so wrapping again gives the same bytes.
    pub(super) fn wrap(&self, name: &str, data_key: &SecretKey) -> Result<WrappedKey> {
        let Some(key) = self.0.get(name) else { bail!(Refused, "key `{name}` is not configured") };
        let mut wrapped = vec![0; KEY_BYTES + 8];
        AesKek::new(&AES_256, &key.0[..])
            .and_then(|key| key.wrap(&data_key.0[..], &mut wrapped))
            .map_err(library_failed)?;
        Ok(WrappedKey { key_name: name.into(), data_key: wrapped.into() })
    }

    /// Returns the configured name of the key that wrapped a data key, which differs from the stored one after a rename.
    pub(super) fn name_for(&self, wrapped: &WrappedKey) -> Option<&str> {
        let mut keys = self.0.get_key_value(&wrapped.key_name).into_iter().chain(&self.0);
        keys.find(|(_, key)| key.unwrap(&wrapped.data_key).is_some()).map(|(name, _)| name.as_str())
    }

    /// Unwraps a data key. It tries the named key and then all others, so that a key can be renamed.
    pub(super) fn unwrap(&self, wrapped: &WrappedKey) -> Result<SecretKey> {
        let name = &wrapped.key_name;
        let named = self.0.get(&wrapped.key_name);
        match named.into_iter().chain(self.0.values()).find_map(|key| key.unwrap(&wrapped.data_key)) {
            Some(data_key) => Ok(data_key),
            None if named.is_some() => {
                bail!(Refused, "key `{name}` is wrong: the segment was encrypted under another key of that name")
            }
            None => {
                bail!(
                    Refused,
                    "the segment is encrypted under key `{name}`, which is not configured; add it as [keys.{name}]"
                )
            }
        }
    }
}

#[cfg(any(test, feature = "test-support"))]
impl Keyring {
    /// Returns a keyring for tests, in which each key is one repeated byte.
    pub fn example(keys: &[(&str, u8)]) -> Self {
        Self(keys.iter().map(|&(name, byte)| (name.into(), SecretKey(Zeroizing::new([byte; KEY_BYTES])))).collect())
    }
}
