//! An Avro schema, as far as decoding needs it.
//!
//! The apache-avro crate forgets whether a UUID is text or bytes, reads a record that is cut short as nulls, and
//! allocates whatever a length says.

use std::collections::{HashMap, HashSet};

use coldlog_common::error::{Error, Kind, Result, bail};
use serde_json::Value as Json;

use super::connect::Meaning;
use crate::rows::paths::NAMESPACE_END;

pub struct Schema {
    pub root: Node,
    /// Records, enums and fixed types, each with its full name.
    pub named: Vec<(String, Node)>,
}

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
    /// Each branch with its name.
    Union(Vec<(String, Node)>),
    Named(usize),
    Logical(Logical, Box<Node>),
    Connect(Meaning, Box<Node>),
}

/// A time has the digits that its unit lacks, down to a microsecond.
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
    places: HashMap<String, usize>,
}

fn malformed(what: &str) -> Error {
    Error::new(Kind::Invalid, format!("it is not an Avro schema: {what}"))
}

impl Schema {
    /// The last text is the schema, and those before it are what it refers to.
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
            (Json::String(name), _) => self.known(name, namespace)?,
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

    fn known(&self, name: &str, namespace: &str) -> Result<Node> {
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
                .find_map(|full| self.places.get(full))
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
        // Before its fields, which may refer to it.
        self.named.push((format!("{namespace}.{name}"), Node::Null));
        self.places.insert(format!("{namespace}.{name}"), at);
        self.named[at].1 = match json["type"].as_str() {
            Some("enum") => Node::Enum(list("symbols")?.iter().map(text).collect::<Result<_>>()?),
            Some("fixed") => with_logical(
                json,
                Node::Fixed(json["size"].as_u64().ok_or_else(|| malformed("a size is missing"))? as usize),
            ),
            _ => {
                let field = |field: &Json| Ok((text(&field["name"])?, self.node(&field["type"], namespace)?));
                let record = Node::Record(list("fields")?.iter().map(field).collect::<Result<_>>()?);
                Meaning::given(&format!("{namespace}.{name}"), &Json::Null, record)
            }
        };
        Ok(Node::Named(at))
    }
}

/// Gives each branch a name that no other has in any case: its short name, its full name, or that with its position.
fn union(mut branches: Vec<(String, Node)>) -> Node {
    let spellings = |(at, (full, _)): (usize, &(String, Node))| {
        let (namespace, short) = full.rsplit_once('.').unwrap_or(("", full));
        let namespace = namespace.replace('.', "_");
        let long = if namespace.is_empty() { short.into() } else { format!("{namespace}{NAMESPACE_END}{short}") };
        [short.into(), long, format!("{at}-{namespace}{NAMESPACE_END}{short}")]
    };
    let spellings: Vec<[String; 3]> = branches.iter().enumerate().map(spellings).collect();
    let mut uses = HashMap::<String, HashSet<usize>>::new();
    for (at, own) in spellings.iter().enumerate() {
        own.iter().for_each(|name| _ = uses.entry(name.to_lowercase()).or_default().insert(at));
    }
    for ((name, _), own) in branches.iter_mut().zip(spellings) {
        *name = own.into_iter().find(|name| uses[&name.to_lowercase()].len() == 1).unwrap_or_default();
    }
    Node::Union(branches)
}

/// One that is unknown, or that Iceberg cannot hold, leaves the type beneath it.
fn with_logical(json: &Json, node: Node) -> Node {
    let node = Meaning::given(json["connect.name"].as_str().unwrap_or_default(), &json["connect.parameters"], node);
    let name = json["logicalType"].as_str().unwrap_or_default();
    let digits = [("-millis", 3), ("-micros", 0), ("-nanos", -3)]
        .into_iter()
        .find_map(|(unit, digits)| Some((name.strip_suffix(unit)?, digits)));
    let logical = match (name, digits, &node) {
        ("decimal", _, Node::Bytes | Node::Fixed(_)) => {
            match (json["precision"].as_u64(), json["scale"].as_u64().unwrap_or(0)) {
                // Kafka Connect says 64 where it does not know.
                (Some(precision @ 1..), scale) if scale <= precision.min(38) => {
                    Logical::Decimal { precision: precision.min(38) as u8, scale: scale as u8 }
                }
                _ => return node,
            }
        }
        ("uuid", _, Node::String | Node::Fixed(16)) => Logical::Uuid,
        ("date", _, Node::Int) => Logical::Date,
        (_, Some(("time", digits)), Node::Int | Node::Long) => Logical::Time(digits),
        (_, Some(("timestamp", digits)), Node::Long) => Logical::Timestamp(digits),
        (_, Some(("local-timestamp", digits)), Node::Long) => Logical::LocalTimestamp(digits),
        _ => return node,
    };
    Node::Logical(logical, node.into())
}
