//! Decodes JSON. Numbers keep their original text, and strings are copied only if they have escapes.

use std::borrow::Cow;

use coldlog_common::error::{Error, Kind, Result, bail};
use jiter::{Jiter, JiterError, Peek};

use super::limits::{Budget, MAX_DEPTH, MAX_VALUES};
use crate::rows::{Fields, Value};

struct Parser<'a> {
    text: &'a str,
    jiter: Jiter<'a>,
    budget: Budget,
    extra_depth: usize,
}

pub fn json_error(error: JiterError) -> Error {
    Error::new(Kind::Invalid, format!("it is not JSON: {error}"))
}

/// Decodes an object.
pub fn decode(bytes: &[u8]) -> Result<Fields<'_>> {
    match value(bytes)? {
        Value::Struct(fields) => Ok(fields),
        _ => bail!(Invalid, "it is JSON, but not an object"),
    }
}

/// Decodes any JSON value.
pub fn value(bytes: &[u8]) -> Result<Value<'_>> {
    parse(bytes, 0)
}

/// Decodes JSON that the mirror wrote. It allows more depth, because union branches and wrappers add levels.
pub fn stored_json(bytes: &[u8]) -> Result<Value<'_>> {
    parse(bytes, 2 * MAX_DEPTH)
}

fn parse(bytes: &[u8], extra_depth: usize) -> Result<Value<'_>> {
    let Ok(text) = str::from_utf8(bytes) else { bail!(Invalid, "it is not JSON: it is not UTF-8") };
    let text = text.trim_start_matches('\u{feff}');
    let mut parser = Parser { text, jiter: Jiter::new(text.as_bytes()), budget: Budget(MAX_VALUES), extra_depth };
    let first = parser.jiter.peek().map_err(json_error)?;
    let value = parser.value(first, 0)?;
    parser.jiter.finish().map_err(json_error)?;
    Ok(value)
}

/// Borrows `parsed` from `text` if it lies there, and otherwise copies it. The parser's strings are valid only until
/// its next call.
fn borrow_or_copy<'a>(text: &'a str, parsed: &str) -> Cow<'a, str> {
    let start = parsed.as_ptr().addr().wrapping_sub(text.as_ptr().addr());
    text.get(start..).and_then(|rest| rest.get(..parsed.len())).map_or_else(|| parsed.to_owned().into(), Cow::Borrowed)
}

impl<'a> Parser<'a> {
    fn value(&mut self, first: Peek, depth: usize) -> Result<Value<'a>> {
        self.budget.spend(depth.saturating_sub(self.extra_depth))?;
        let text = self.text;
        Ok(match first {
            Peek::Null => self.jiter.known_null().map(|()| Value::Null).map_err(json_error)?,
            Peek::True | Peek::False => Value::Boolean(self.jiter.known_bool(first).map_err(json_error)?),
            Peek::String => Value::Text(borrow_or_copy(text, self.jiter.known_str().map_err(json_error)?)),
            Peek::Array => {
                let mut items = Vec::new();
                let mut next = self.jiter.known_array().map_err(json_error)?;
                while let Some(first) = next {
                    items.push(self.value(first, depth + 1)?);
                    next = self.jiter.array_step().map_err(json_error)?;
                }
                Value::List(items)
            }
            Peek::Object => {
                let mut fields = Vec::with_capacity(if depth == 0 { 16 } else { 0 });
                let mut next = self.jiter.known_object().map_err(json_error)?.map(|name| borrow_or_copy(text, name));
                while let Some(name) = next {
                    let first = self.jiter.peek().map_err(json_error)?;
                    fields.push((name, self.value(first, depth + 1)?));
                    next = self.jiter.next_key().map_err(json_error)?.map(|name| borrow_or_copy(text, name));
                }
                Value::Struct(fields)
            }
            _ => {
                let start = self.jiter.current_index();
                self.jiter.known_number_bytes(first).map_err(json_error)?;
                Value::Number(text.get(start..self.jiter.current_index()).unwrap_or_default())
            }
        })
    }
}
