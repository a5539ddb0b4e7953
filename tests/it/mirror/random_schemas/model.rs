//! A model of the types and values of Avro and Protobuf, and a random generator for them.

use std::{collections::BTreeMap, ops::RangeInclusive};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    Avro,
    Protobuf,
}

/// A type in a schema. The unit of a time or timestamp is given as its number of fractional digits.
#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Boolean,
    /// An integer type, with its name in Avro or Protobuf.
    Integer(&'static str),
    Float,
    Double,
    Text,
    Bytes,
    Decimal {
        precision: u32,
        scale: u32,
    },
    Date,
    Time(u32),
    Timestamp {
        digits: u32,
        is_local: bool,
    },
    /// `google.protobuf.Timestamp`, whose value is a count of nanoseconds.
    Instant,
    Uuid,
    Enum(String),
    Fixed(String),
    Optional(Box<Kind>),
    /// One of Protobuf's wrappers of a scalar.
    Wrapper(Box<Kind>),
    List(Box<Kind>),
    Map(Box<Kind>, Box<Kind>),
    Record(String, Vec<(&'static str, Kind)>),
    Union(Vec<Kind>),
    /// A recursive reference to the schema's outermost record.
    Root,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Datum {
    Null,
    Boolean(bool),
    /// An integer, an unscaled decimal, or a time as a count of its unit.
    Integer(i128),
    /// The bits of a double, so that NaN equals itself and the two zeros differ.
    Real(u64),
    Text(String),
    Bytes(Vec<u8>),
    List(Vec<Datum>),
    /// A record, or a map with its keys as text.
    Fields(BTreeMap<String, Datum>),
    Branch(usize, Box<Datum>),
}

pub const ROOT: &str = "Root";
pub const SYMBOLS: [&str; 2] = ["NEW", "PAID"];
const FIELD_NAMES: [&str; 7] = ["a", "A", "b", "c", "d", "e", "kafka_offset"];
const MAX_DEPTH: usize = 3;
const PROTOBUF_INTEGERS: [&str; 10] =
    ["int32", "sint32", "sfixed32", "uint32", "fixed32", "int64", "sint64", "sfixed64", "uint64", "fixed64"];
const TEXTS: [&str; 7] = ["", "NEW", "Zoë\n\0", "null", r#"{"a":1}"#, "a/b~", "01010101-0101-0101-0101-01010101ABCD"];
const UUIDS: [&str; 4] = [
    "01010101-0101-0101-0101-01010101abcd",
    "01010101-0101-0101-0101-01010101ABCD",
    "0101010101010101010101010101abcd",
    "",
];
const REALS: [f64; 12] = [
    0.0,
    -0.0,
    0.1,
    10.0,
    -1.5,
    4_611_686_018_427_387_904.0,
    123_456_792.0,
    5e-324,
    f64::MAX,
    f64::NAN,
    f64::INFINITY,
    f64::NEG_INFINITY,
];
/// The seconds from 1970 to the years 1 and 10000.
const YEARS: [i128; 2] = [-62_135_596_800, 253_402_300_800];

impl Kind {
    /// Returns the type's branch name in an Avro union.
    pub fn branch_name(&self) -> &str {
        match self {
            Self::Boolean => "boolean",
            Self::Integer(name) => name,
            Self::Float => "float",
            Self::Double => "double",
            Self::Text | Self::Uuid => "string",
            Self::Bytes | Self::Decimal { .. } => "bytes",
            Self::Date | Self::Time(3) => "int",
            Self::Time(_) | Self::Timestamp { .. } => "long",
            Self::List(_) => "array",
            Self::Map(..) => "map",
            Self::Enum(name) | Self::Fixed(name) | Self::Record(name, _) => name,
            Self::Root => ROOT,
            Self::Instant | Self::Optional(_) | Self::Wrapper(_) | Self::Union(_) => panic!("{self:?} is no branch"),
        }
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Integer(_) | Self::Float | Self::Double | Self::Decimal { .. })
    }

    pub fn is_message(&self) -> bool {
        matches!(self, Self::Record(..) | Self::Root | Self::Instant | Self::Wrapper(_))
    }

    fn range(&self) -> RangeInclusive<i128> {
        match self {
            Self::Decimal { precision, .. } => 1 - 10i128.pow(*precision)..=10i128.pow(*precision) - 1,
            Self::Instant => i128::from(i64::MIN) * 1_000_000_000..=i128::from(i64::MAX) * 1_000_000_000,
            _ => match self.branch_name() {
                "int" | "int32" | "sint32" | "sfixed32" => i32::MIN.into()..=i32::MAX.into(),
                "uint32" | "fixed32" => 0..=u32::MAX.into(),
                "uint64" | "fixed64" => 0..=u64::MAX.into(),
                _ => i64::MIN.into()..=i64::MAX.into(),
            },
        }
    }
}

pub struct Generator {
    pub random: StdRng,
    dialect: Dialect,
    name_count: usize,
}

impl Generator {
    pub fn new(dialect: Dialect, seed: u64) -> Self {
        Self { random: StdRng::seed_from_u64(seed), dialect, name_count: 0 }
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.random).unwrap().clone()
    }

    fn name(&mut self) -> String {
        self.name_count += 1;
        format!("Type{}", self.name_count)
    }

    /// Generates versions of a schema. Each is derived from the previous one, and may be incompatible with it.
    pub fn versions(&mut self, count: usize) -> Vec<Kind> {
        let mut versions = vec![Kind::Record(ROOT.into(), FIELD_NAMES.map(|name| (name, self.field(0))).into())];
        while versions.len() < count {
            versions.push(self.changed_inside(&versions[versions.len() - 1], 0));
        }
        versions
    }

    fn number(&mut self) -> Kind {
        match (self.random.random_range(0..6), self.dialect) {
            (0, _) => Kind::Float,
            (1, _) => Kind::Double,
            (2 | 3, Dialect::Avro) => {
                let (precision, scale) = self.pick(&[(5, 2), (20, 2), (9, 4), (38, 0), (38, 38)]);
                Kind::Decimal { precision, scale }
            }
            (_, Dialect::Avro) => Kind::Integer(self.pick(&["int", "long"])),
            (_, Dialect::Protobuf) => Kind::Integer(self.pick(&PROTOBUF_INTEGERS)),
        }
    }

    fn scalar(&mut self) -> Kind {
        match (self.random.random_range(0..16), self.dialect) {
            (0, _) => Kind::Boolean,
            (1 | 2, _) => Kind::Text,
            (3, _) => Kind::Bytes,
            (4, _) => Kind::Enum(self.name()),
            (5, Dialect::Avro) => Kind::Fixed(self.name()),
            (6, Dialect::Avro) => Kind::Date,
            (7, Dialect::Avro) => Kind::Time(self.pick(&[3, 6])),
            (8 | 9, Dialect::Avro) => Kind::Timestamp { digits: self.pick(&[3, 6, 9]), is_local: self.random.random() },
            (10, Dialect::Avro) => Kind::Uuid,
            (5 | 6, Dialect::Protobuf) => Kind::Instant,
            (7, Dialect::Protobuf) => {
                Kind::Wrapper(self.pick(&[Kind::Text, Kind::Double, Kind::Integer("uint64"), Kind::Boolean]).into())
            }
            _ => self.number(),
        }
    }

    /// Generates a type that a list, a map or a union can hold in both formats.
    fn element(&mut self, depth: usize) -> Kind {
        if depth >= MAX_DEPTH || self.random.random_bool(0.7) {
            return self.scalar();
        }
        let names: Vec<&str> = FIELD_NAMES.into_iter().filter(|_| self.random.random_bool(0.3)).collect();
        Kind::Record(self.name(), names.into_iter().map(|name| (name, self.field(depth + 1))).collect())
    }

    fn field(&mut self, depth: usize) -> Kind {
        let is_avro = self.dialect == Dialect::Avro;
        let inner = |generator: &mut Self| {
            if is_avro && depth < MAX_DEPTH { generator.field(depth + 1) } else { generator.element(depth) }
        };
        match self.random.random_range(0..16) {
            0 | 1 => Kind::List(inner(self).into()),
            2 | 3 => {
                let keys = [Kind::Text, Kind::Boolean, Kind::Integer("sint32"), Kind::Integer("uint64")];
                let key = if is_avro { Kind::Text } else { self.pick(&keys) };
                Kind::Map(key.into(), inner(self).into())
            }
            4 | 5 if is_avro => {
                let first = self.element(depth);
                self.union(vec![first], depth)
            }
            6 => Kind::Optional(Kind::Root.into()),
            choice => match self.element(depth) {
                // A Protobuf message can always be absent.
                kind if choice < 10 || !is_avro && kind.is_message() => Kind::Optional(kind.into()),
                kind => kind,
            },
        }
    }

    /// Adds random branches to a union. At most one branch is numeric, because a numeric column can widen, and a cell
    /// then need not show which numeric branch it came from.
    fn union(&mut self, mut branches: Vec<Kind>, depth: usize) -> Kind {
        let count = branches.len() + self.random.random_range(1..3);
        for _ in 0..10 {
            let new = if self.random.random_bool(0.1) { Kind::List(self.scalar().into()) } else { self.element(depth) };
            let clashes = |old: &Kind| old.branch_name() == new.branch_name() || old.is_number() && new.is_number();
            if branches.len() < count && !branches.iter().any(clashes) {
                branches.push(new);
            }
        }
        let union = if branches.len() == 1 { branches.remove(0) } else { Kind::Union(branches) };
        if self.random.random() { Kind::Optional(union.into()) } else { union }
    }

    fn changed_field(&mut self, kind: &Kind, depth: usize) -> Kind {
        let bare = if let Kind::Optional(inner) = kind { &**inner } else { kind };
        match (self.random.random_range(0..8), bare) {
            (0, _) => self.field(depth),
            (1 | 2, _) if self.dialect == Dialect::Protobuf => self.changed_inside(kind, depth),
            (1 | 2, Kind::Union(branches)) => self.union(branches.clone(), depth),
            (1 | 2, _) if *bare != Kind::Root => self.union(vec![bare.clone()], depth),
            _ => self.changed_inside(kind, depth),
        }
    }

    fn changed_inside(&mut self, kind: &Kind, depth: usize) -> Kind {
        match kind {
            _ if kind.is_number() && self.random.random() => self.number(),
            Kind::Uuid if self.random.random() => Kind::Text,
            Kind::Optional(inner) => Kind::Optional(self.changed_inside(inner, depth).into()),
            Kind::List(inner) => Kind::List(self.changed_inside(inner, depth).into()),
            Kind::Map(key, inner) => Kind::Map(key.clone(), self.changed_inside(inner, depth).into()),
            Kind::Record(name, old) => {
                let changed = |field_name| match old.iter().find(|(name, _)| *name == field_name) {
                    Some((_, kind)) if self.random.random_bool(0.9) => {
                        Some((field_name, self.changed_field(kind, depth + 1)))
                    }
                    None if self.random.random_bool(0.2) => Some((field_name, self.field(depth + 1))),
                    _ => None,
                };
                Kind::Record(name.clone(), FIELD_NAMES.into_iter().filter_map(changed).collect())
            }
            _ => kind.clone(),
        }
    }

    fn integer(&mut self, kind: &Kind) -> i128 {
        let range = kind.range();
        let mut edges = vec![*range.start(), *range.end(), 0, -1, 1, 1000, 123_456_790, (1 << 53) + 1, 1 << 62];
        let per_second = match kind {
            Kind::Time(digits) | Kind::Timestamp { digits, .. } => Some(10i128.pow(*digits)),
            Kind::Instant => Some(1_000_000_000),
            _ => None,
        };
        if let Some(per_second) = per_second {
            let seconds = [YEARS[0], YEARS[1], 86_400, 2 * 86_400, 1_000_000_000_000];
            edges.extend(seconds.into_iter().flat_map(|seconds| [seconds * per_second - 1, seconds * per_second]));
        } else if *kind == Kind::Date {
            edges.extend(YEARS.into_iter().flat_map(|seconds| [seconds / 86_400 - 1, seconds / 86_400]));
        }
        edges.retain(|edge| range.contains(edge));
        self.pick(&edges)
    }

    /// Generates a value of `kind`. `nesting` is the number of recursive references that enclose the value.
    pub fn datum(&mut self, root: &Kind, kind: &Kind, nesting: usize) -> Datum {
        let count = self.random.random_range(0..3);
        match kind {
            Kind::Boolean => Datum::Boolean(self.random.random()),
            Kind::Float => Datum::Real(f64::from(self.pick(&REALS) as f32).to_bits()),
            Kind::Double => Datum::Real(self.pick(&REALS).to_bits()),
            Kind::Text => Datum::Text(self.pick(&TEXTS).into()),
            Kind::Uuid => Datum::Text(self.pick(&UUIDS).into()),
            // A Protobuf record can have a number that its schema has no symbol for.
            Kind::Enum(_) if self.dialect == Dialect::Protobuf && count == 0 => Datum::Text("-7".into()),
            Kind::Enum(_) => Datum::Text(self.pick(&SYMBOLS).into()),
            Kind::Bytes => Datum::Bytes(self.pick(&[&b""[..], b"NEW", b"\xff\0"]).into()),
            Kind::Fixed(_) => Datum::Bytes(self.pick(&[b"NEW", b"\xff\0\0"]).into()),
            Kind::Optional(inner) if count == 0 || **inner == Kind::Root && nesting > 0 => Datum::Null,
            Kind::Optional(inner) | Kind::Wrapper(inner) => self.datum(root, inner, nesting),
            Kind::List(item) => Datum::List((0..count).map(|_| self.datum(root, item, nesting)).collect()),
            Kind::Map(key, item) => {
                let entry = |_| {
                    let key = match self.datum(root, key, nesting) {
                        Datum::Boolean(flag) => flag.to_string(),
                        Datum::Integer(number) => number.to_string(),
                        Datum::Text(text) => text,
                        other => panic!("{other:?} is no key"),
                    };
                    (key, self.datum(root, item, nesting))
                };
                Datum::Fields((0..count).map(entry).collect())
            }
            Kind::Record(_, fields) => Datum::Fields(
                fields.iter().map(|(name, kind)| (name.to_string(), self.datum(root, kind, nesting))).collect(),
            ),
            Kind::Union(branches) => {
                let at = self.random.random_range(0..branches.len());
                Datum::Branch(at, self.datum(root, &branches[at], nesting).into())
            }
            Kind::Root => self.datum(root, root, nesting + 1),
            _ => Datum::Integer(self.integer(kind)),
        }
    }
}
