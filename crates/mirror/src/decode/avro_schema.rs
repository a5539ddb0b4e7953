//! Parses the parts of an Avro schema that decoding needs.
//!
//! The apache-avro crate is not used, for three reasons. It forgets whether a UUID is text or bytes, it reads a
//! truncated record as nulls, and it allocates any length that the input declares.

use std::collections::{HashMap, HashSet};

use coldlog_common::error::{Error, Kind, Result, bail};
use serde_json::Value as Json;

use super::connect::ConnectType;
use crate::rows::paths::NAMESPACE_END;

/// A parsed Avro schema.
pub struct Schema {
    pub root: Node,
    /// Records, enums and fixed types, each with its full name.
    pub named: Vec<(String, Node)>,
}

/// One type in a schema.
pub enum Node {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    String,
    Fixed(usize),
    Enum(Vec<String>),
    Record(Vec<(String, Node)>),
    Array(Box<Node>),
    Map(Box<Node>),
    /// The branches of a union, each with its name.
    Union(Vec<(String, Node)>),
    /// An index into `Schema::named`.
    Named(usize),
    Logical(Logical, Box<Node>),
    Connect(ConnectType, Box<Node>),
}

/// An Avro logical type. A time carries the power of ten that converts its unit to microseconds.
#[derive(Clone, Copy)]
pub enum Logical {
    Decimal { precision: u8, scale: u8 },
    Uuid,
    Date,
    Time(i32),
    Timestamp(i32),
    LocalTimestamp(i32),
}

#[derive(Default)]
struct Parser {
    named: Vec<(String, Node)>,
    index_by_name: HashMap<String, usize>,
}

fn malformed(what: &str) -> Error {
    Error::new(Kind::Invalid, format!("it is not an Avro schema: {what}"))
}

impl Schema {
    /// Parses the last text as the schema. The texts before it define the types that it references.
    pub fn parse<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut parser = Parser::default();
        let mut root = Node::Null;
        for text in texts {
            root = parser.node(&serde_json::from_str(text).map_err(|error| malformed(&error.to_string()))?, "")?;
        }
        Ok(Self { root, named: parser.named })
    }
}

impl Parser {
    fn node(&mut self, json: &Json, namespace: &str) -> Result<Node> {
        let node = match (json, json["type"].as_str()) {
            (Json::String(name), _) => self.resolve(name, namespace)?,
            (Json::Array(branches), _) => {
                union(branches.iter().map(|branch| self.branch(branch, namespace)).collect::<Result<_>>()?)
            }
            (_, Some("record" | "error" | "enum" | "fixed")) => return self.define(json, namespace),
            (_, Some("array")) => Node::Array(self.node(&json["items"], namespace)?.into()),
            (_, Some("map")) => Node::Map(self.node(&json["values"], namespace)?.into()),
            (Json::Object(_), _) => self.node(&json["type"], namespace)?,
            _ => return Err(malformed("a type is missing")),
        };
        Ok(with_logical(json, node))
    }

    fn branch(&mut self, json: &Json, namespace: &str) -> Result<(String, Node)> {
        let node = self.node(json, namespace)?;
        let name = if let Node::Named(at) = node {
            Some(self.named[at].0.as_str())
        } else {
            json.as_str().or(json["type"].as_str())
        };
        Ok((name.unwrap_or("union").into(), node))
    }

    fn resolve(&self, name: &str, namespace: &str) -> Result<Node> {
        Ok(match name {
            "null" => Node::Null,
            "boolean" => Node::Boolean,
            "int" => Node::Int,
            "long" => Node::Long,
            "float" => Node::Float,
            "double" => Node::Double,
            "bytes" => Node::Bytes,
            "string" => Node::String,
            _ => match [format!("{namespace}.{name}"), name.into(), format!(".{name}")]
                .iter()
                .find_map(|full| self.index_by_name.get(full))
            {
                Some(at) => Node::Named(*at),
                None => bail!(Invalid, "its type {name} is not defined"),
            },
        })
    }

    fn define(&mut self, json: &Json, outer: &str) -> Result<Node> {
        let name = json["name"].as_str().ok_or_else(|| malformed("a type has no name"))?;
        let (namespace, name) = name.rsplit_once('.').unwrap_or((json["namespace"].as_str().unwrap_or(outer), name));
        let at = self.named.len();
        let list = |key: &str| json[key].as_array().ok_or_else(|| malformed(&format!("{name} has no {key}")));
        let text = |json: &Json| json.as_str().map(String::from).ok_or_else(|| malformed("a name is missing"));
        // The name is registered before the fields are parsed, because they may refer to it.
        self.named.push((format!("{namespace}.{name}"), Node::Null));
        self.index_by_name.insert(format!("{namespace}.{name}"), at);
        self.named[at].1 = match json["type"].as_str() {
            Some("enum") => Node::Enum(list("symbols")?.iter().map(text).collect::<Result<_>>()?),
            Some("fixed") => with_logical(
                json,
                Node::Fixed(json["size"].as_u64().ok_or_else(|| malformed("a size is missing"))? as usize),
            ),
            _ => {
                let field = |field: &Json| Ok((text(&field["name"])?, self.node(&field["type"], namespace)?));
                let record = Node::Record(list("fields")?.iter().map(field).collect::<Result<_>>()?);
                ConnectType::annotate(&format!("{namespace}.{name}"), &Json::Null, record)
            }
        };
        Ok(Node::Named(at))
    }
}

/// Builds a union whose branch names are unique, ignoring case. Each branch gets its short name if that is unique, else
/// its full name, else its full name prefixed with its position.
fn union(mut branches: Vec<(String, Node)>) -> Node {
    let spellings = |(at, (full, _)): (usize, &(String, Node))| {
        let (namespace, short) = full.rsplit_once('.').unwrap_or(("", full));
        let namespace = namespace.replace('.', "_");
        let long = if namespace.is_empty() { short.into() } else { format!("{namespace}{NAMESPACE_END}{short}") };
        [short.into(), long, format!("{at}-{namespace}{NAMESPACE_END}{short}")]
    };
    let spellings: Vec<[String; 3]> = branches.iter().enumerate().map(spellings).collect();
    let mut uses = HashMap::<String, HashSet<usize>>::new();
    for (at, candidates) in spellings.iter().enumerate() {
        candidates.iter().for_each(|name| _ = uses.entry(name.to_lowercase()).or_default().insert(at));
    }
    for ((name, _), candidates) in branches.iter_mut().zip(spellings) {
        *name = candidates.into_iter().find(|name| uses[&name.to_lowercase()].len() == 1).unwrap_or_default();
    }
    Node::Union(branches)
}

/// Wraps `node` in its logical type, unless that is unknown or Iceberg cannot represent it.
fn with_logical(json: &Json, node: Node) -> Node {
    let node =
        ConnectType::annotate(json["connect.name"].as_str().unwrap_or_default(), &json["connect.parameters"], node);
    let name = json["logicalType"].as_str().unwrap_or_default();
    let unit_exponent = [("-millis", 3), ("-micros", 0), ("-nanos", -3)]
        .into_iter()
        .find_map(|(unit, unit_exponent)| Some((name.strip_suffix(unit)?, unit_exponent)));
    let logical = match (name, unit_exponent, &node) {
        ("decimal", _, Node::Bytes | Node::Fixed(_)) => {
            match (json["precision"].as_u64(), json["scale"].as_u64().unwrap_or(0)) {
                // Kafka Connect writes a precision of 64 when the precision is unknown.
                (Some(precision @ 1..), scale) if scale <= precision.min(38) => {
                    Logical::Decimal { precision: precision.min(38) as u8, scale: scale as u8 }
                }
                _ => return node,
            }
        }
        ("uuid", _, Node::String | Node::Fixed(16)) => Logical::Uuid,
        ("date", _, Node::Int) => Logical::Date,
        (_, Some(("time", unit_exponent)), Node::Int | Node::Long) => Logical::Time(unit_exponent),
        (_, Some(("timestamp", unit_exponent)), Node::Long) => Logical::Timestamp(unit_exponent),
        (_, Some(("local-timestamp", unit_exponent)), Node::Long) => Logical::LocalTimestamp(unit_exponent),
        _ => return node,
    };
    Node::Logical(logical, node.into())
}
