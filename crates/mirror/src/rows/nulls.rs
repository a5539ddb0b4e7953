//! Lists the fields that a JSON record sets to null, since a column cannot distinguish them from absent fields.

use std::fmt::Write;

use coldlog_common::error::{Result, bail};

use super::{Value, rescue::pointer_step};

/// The column that lists the JSON Pointers of a record's null fields.
pub const NULLS: &str = "kafka_nulls";
/// The size limit of one row's JSON Pointers. Each null has a full pointer, so they can be much larger than the record.
const MAX_BYTES: usize = 64 << 20;

#[derive(Default)]
struct NullCollector<'v> {
    path: Vec<Step<'v>>,
    pointers: Vec<Value<'static>>,
    bytes: usize,
}

enum Step<'v> {
    Field(&'v str),
    Item(usize),
}

pub fn sample() -> Value<'static> {
    Value::List(vec![Value::text("")])
}

/// Sets the row's `kafka_nulls` to the JSON Pointers of the nulls in the fields that follow it.
pub fn fill(row: &mut Value) -> Result<()> {
    let Value::Struct(fields) = row else { return Ok(()) };
    let Some(at) = fields.iter().position(|(name, _)| name == NULLS) else { return Ok(()) };
    let mut collector = NullCollector::default();
    fields[at + 1..].iter().try_for_each(|(name, value)| collector.visit(Step::Field(name), value))?;
    if !collector.pointers.is_empty() {
        fields[at].1 = Value::List(collector.pointers);
    }
    Ok(())
}

impl<'v> NullCollector<'v> {
    fn visit(&mut self, step: Step<'v>, value: &'v Value) -> Result<()> {
        if !matches!((&step, value), (Step::Field(_), Value::Null) | (_, Value::Struct(_) | Value::List(_))) {
            return Ok(());
        }
        self.path.push(step);
        match value {
            Value::Struct(fields) => {
                fields.iter().try_for_each(|(name, value)| self.visit(Step::Field(name), value))?
            }
            Value::List(items) => {
                items.iter().enumerate().try_for_each(|(at, item)| self.visit(Step::Item(at), item))?
            }
            _ => self.add_pointer()?,
        }
        self.path.pop();
        Ok(())
    }

    fn add_pointer(&mut self) -> Result<()> {
        let mut pointer = String::new();
        for step in &self.path {
            match step {
                Step::Field(name) => pointer += &pointer_step(name),
                Step::Item(at) => _ = write!(pointer, "/{at}"),
            }
        }
        self.bytes += pointer.len();
        if self.bytes > MAX_BYTES {
            bail!(
                Invalid,
                "the names of its null fields take over {} MiB; drop {NULLS} to leave them out",
                MAX_BYTES >> 20
            );
        }
        self.pointers.push(Value::Text(pointer.into()));
        Ok(())
    }
}
