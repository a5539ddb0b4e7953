//! Validated identifiers of Kafka topics, partitions and clusters.

use std::{fmt, sync::Arc};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use coldlog_common::error::{Error, Kind, Result, bail};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A topic name that Kafka accepts. It therefore contains no path separator.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Topic(Arc<str>);

impl Topic {
    const MAX_LENGTH: usize = 249;

    /// Validates a topic name by Kafka's rules.
    pub fn new(name: &str) -> Result<Self> {
        if name.len() > Self::MAX_LENGTH {
            bail!(Invalid, "topic name has {} bytes, and the limit is {}", name.len(), Self::MAX_LENGTH);
        }
        if matches!(name, "" | "." | "..") {
            bail!(Invalid, "topic name {name:?} is not allowed");
        }
        if let Some(bad) = name.chars().find(|c| !c.is_ascii_alphanumeric() && !"._-".contains(*c)) {
            bail!(Invalid, "topic name {name:?} has {bad:?}; only ASCII letters, digits, '.', '_' and '-' are allowed");
        }
        Ok(Self(name.into()))
    }

    /// Returns the name.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A topic id, segment id or archive id. It displays in base64url, as in Kafka's tools. Object names use hex.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uuid(pub [u8; 16]);

impl Uuid {
    /// The id of all zeros, which stands for a topic that has no id.
    pub const ZERO: Self = Self([0; 16]);

    /// Converts exactly 16 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        bytes
            .try_into()
            .map(Self)
            .map_err(|_| Error::new(Kind::Invalid, format!("must be 16 bytes, not {}", bytes.len())))
    }

    /// Parses exactly 32 lower-case hex digits.
    pub fn from_hex(text: &str) -> Option<Self> {
        let id = Self(u128::from_str_radix(text, 16).ok()?.to_be_bytes());
        (id.hex() == text).then_some(id)
    }

    /// Parses an id in hex or in base64url.
    pub fn parse(text: &str) -> Result<Self> {
        Self::from_hex(text).or_else(|| Self::from_bytes(&URL_SAFE_NO_PAD.decode(text).ok()?).ok()).ok_or_else(|| {
            Error::new(
                Kind::Invalid,
                format!("{text:?} is not an id: expected 22 base64url characters or 32 hex digits"),
            )
        })
    }

    /// Returns the id as 32 lower-case hex digits.
    pub fn hex(&self) -> String {
        format!("{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&URL_SAFE_NO_PAD.encode(self.0))
    }
}

/// A Kafka cluster's id. Kafka accepts any text as one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterId(String);

impl ClusterId {
    /// The maximum length in bytes. It keeps the id's hex form short enough for an object name.
    const MAX_LENGTH: usize = 100;

    /// Validates a cluster id, after trimming its whitespace.
    pub fn new(text: &str) -> Result<Self> {
        let text = text.trim();
        if !(1..=Self::MAX_LENGTH).contains(&text.len()) || text.contains(char::is_control) {
            bail!(Invalid, "a cluster id must be 1 to {} bytes of text, as in meta.properties", Self::MAX_LENGTH);
        }
        Ok(Self(text.into()))
    }

    /// Parses the form that object names use.
    pub fn from_hex(text: &str) -> Option<Self> {
        Self::new(&String::from_utf8(hex::decode(text).ok()?).ok()?).ok()
    }

    /// Returns the id's bytes in hex, as object names use it.
    pub fn hex(&self) -> String {
        hex::encode(&self.0)
    }
}

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The identity of a partition. It displays as `topic-number`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PartitionId {
    /// The topic's name.
    pub topic: Topic,
    /// The topic's id, which tells apart topics that had the same name.
    pub topic_id: Uuid,
    /// The partition's number, which is never negative.
    pub number: i32,
}

impl fmt::Display for PartitionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.number)
    }
}

/// Stores a name or an id as the text that it displays as, and validates it when it is read.
macro_rules! stored_as_text {
    ($name:ty, $parse:path) => {
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $parse(&String::deserialize(deserializer)?).map_err(de::Error::custom)
            }
        }
    };
}

stored_as_text!(Topic, Topic::new);
stored_as_text!(Uuid, Uuid::parse);
stored_as_text!(ClusterId, ClusterId::new);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn topic_names_follow_kafkas_rule() {
        for good in ["a", ".snapshot", "a.", "A_b-1", &"x".repeat(249)] {
            assert!(Topic::new(good).is_ok(), "{good}");
        }
        for bad in ["", ".", "..", "a/b", "a b", "주문", &"x".repeat(250)] {
            assert_eq!(Topic::new(bad).unwrap_err().kind, Kind::Invalid, "{bad}");
        }
    }

    #[test]
    fn an_id_parses_from_both_spellings() {
        let id = Uuid::parse("AAAAAAAAAAAAAAAAAAAA_w").unwrap();
        assert_eq!(id.hex(), "000000000000000000000000000000ff");
        assert_eq!(Uuid::parse(&id.hex()).unwrap(), id);
        assert_eq!(Uuid::from_hex("ff"), None);
    }
}
