//! Parses and evaluates a row filter, which has comparisons joined by `and` and `or`, as in SQL.

use std::{cmp::Ordering, iter::Peekable, vec::IntoIter};

use coldlog_common::error::{Error, Kind, Result, bail};

use super::{Value, paths::find};

/// A row filter. It matches if all the conditions in any one of its groups hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Filter(Vec<Vec<Condition>>);

#[derive(Clone, Debug, PartialEq)]
struct Condition {
    path: String,
    test: Test,
    is_negated: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Test {
    Null,
    /// True if comparing the field with any of the literals gives this ordering.
    Compares(Ordering, Vec<Token>),
}

#[derive(Clone, Debug, PartialEq)]
enum Token {
    Word(String),
    Text(String),
    Symbol(&'static str),
}

type Tokens = Peekable<IntoIter<Token>>;

fn malformed() -> Error {
    Error::new(
        Kind::Config,
        "write conditions joined by `and` or `or`, such as: amount >= 10 and country in ('DE', 'FR') and note is not null",
    )
}

fn tokens(mut text: &str) -> Result<Tokens> {
    const SYMBOLS: [&str; 11] = ["<=", ">=", "!=", "<>", "==", "=", "<", ">", "(", ")", ","];
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let (token, rest) = if let Some(symbol) = SYMBOLS.into_iter().find(|symbol| text.starts_with(symbol)) {
            (Token::Symbol(symbol), &text[symbol.len()..])
        } else if "'\"`".contains(first) {
            let mut inside = String::new();
            let mut rest = text;
            // A doubled quote is an escaped quote.
            while let Some(quoted) = rest.strip_prefix(first) {
                let part;
                (part, rest) = quoted.split_once(first).ok_or_else(malformed)?;
                inside.extend(part.chars().chain(rest.starts_with(first).then_some(first)));
            }
            (if first == '`' { Token::Word(inside) } else { Token::Text(inside) }, rest)
        } else {
            let end = text.find(|c: char| c.is_whitespace() || "<>!=(),'\"`".contains(c)).unwrap_or(text.len());
            (
                Token::Word(Some(&text[..end]).filter(|word| !word.is_empty()).ok_or_else(malformed)?.into()),
                &text[end..],
            )
        };
        tokens.push(token);
        text = rest.trim_start();
    }
    Ok(tokens.into_iter().peekable())
}

fn consume(tokens: &mut Tokens, wanted: &str) -> bool {
    let is_wanted = |token: &Token| match token {
        Token::Word(word) => word.eq_ignore_ascii_case(wanted),
        Token::Symbol(symbol) => *symbol == wanted,
        Token::Text(_) => false,
    };
    tokens.next_if(is_wanted).is_some()
}

fn literal(tokens: &mut Tokens) -> Result<Token> {
    match tokens.next() {
        Some(Token::Word(word)) if ["true", "false"].contains(&word.to_lowercase().as_str()) => {
            Ok(Token::Word(word.to_lowercase()))
        }
        Some(Token::Word(word)) if Value::Number(&word).as_double().is_none() => {
            bail!(Config, "{word} is not a number; put text in single quotes, and test for null with `is null`")
        }
        Some(Token::Symbol(_)) | None => Err(malformed()),
        Some(token) => Ok(token),
    }
}

fn condition(tokens: &mut Tokens) -> Result<Condition> {
    use Ordering::*;
    let Some(Token::Word(path)) = tokens.next() else { return Err(malformed()) };
    let has_is = consume(tokens, "is");
    let is_negated = consume(tokens, "not");
    if has_is && consume(tokens, "null") {
        return Ok(Condition { path, test: Test::Null, is_negated });
    }
    if !has_is && consume(tokens, "in") && consume(tokens, "(") {
        let mut literals = vec![literal(tokens)?];
        while consume(tokens, ",") {
            literals.push(literal(tokens)?);
        }
        return consume(tokens, ")")
            .then_some(Condition { path, test: Test::Compares(Equal, literals), is_negated })
            .ok_or_else(malformed);
    }
    let (order, is_negated) = match tokens.next().filter(|_| !has_is && !is_negated) {
        Some(Token::Symbol("=" | "==")) => (Equal, false),
        Some(Token::Symbol("!=" | "<>")) => (Equal, true),
        Some(Token::Symbol(symbol @ ("<" | ">="))) => (Less, symbol == ">="),
        Some(Token::Symbol(symbol @ (">" | "<="))) => (Greater, symbol == "<="),
        _ => return Err(malformed()),
    };
    Ok(Condition { path, test: Test::Compares(order, vec![literal(tokens)?]), is_negated })
}

impl Filter {
    /// Parses a filter such as `amount >= 10 and note is not null`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut tokens = tokens(text.trim())?;
        let mut any = Vec::new();
        let mut all = Vec::new();
        loop {
            all.push(condition(&mut tokens)?);
            if !consume(&mut tokens, "and") {
                any.push(std::mem::take(&mut all));
                if !consume(&mut tokens, "or") {
                    return tokens.next().map_or(Ok(Self(any)), |_| Err(malformed()));
                }
            }
        }
    }

    /// Returns the paths of the fields that the filter tests.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flatten().map(|condition| &*condition.path)
    }

    /// Returns true if the row matches. A field that cannot be compared is an error, so that its row is not lost
    /// silently.
    pub fn admits(&self, row: &Value) -> Result<bool> {
        for all in &self.0 {
            if all
                .iter()
                .map(|condition| condition.holds(row))
                .find(|holds| !matches!(holds, Ok(true)))
                .unwrap_or(Ok(true))?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Condition {
    fn holds(&self, row: &Value) -> Result<bool> {
        let (order, literals, value) = match (&self.test, find(row, &self.path).filter(|value| **value != Value::Null))
        {
            (Test::Null, value) => return Ok(value.is_none() != self.is_negated),
            (_, None) => return Ok(false),
            (Test::Compares(order, literals), Some(value)) => (order, literals, value),
        };
        let Some(orders) = literals.iter().map(|literal| compare(value, literal)).collect::<Option<Vec<_>>>() else {
            // The error does not include the value, because the field may be one that the rule drops.
            bail!(Invalid, "{}: the filter cannot compare it, since it has another type", self.path)
        };
        Ok(orders.contains(order) != self.is_negated)
    }
}

fn compare(value: &Value, literal: &Token) -> Option<Ordering> {
    let value = match value.unbranched(false) {
        Value::Inexact(pair) if pair[0] == Value::Null => &pair[1],
        value => value.nearest(),
    };
    match (value, literal) {
        (Value::Boolean(flag), Token::Word(word)) => Some(flag.cmp(&word.parse().ok()?)),
        (_, Token::Word(word)) if value.is_number() => {
            let number = Value::Number(word);
            match (value, value.as_unscaled(9).zip(number.as_unscaled(9))) {
                (Value::Float(actual), _) => actual.partial_cmp(&number.as_float()?),
                (_, Some((actual, other))) => Some(actual.cmp(&other)),
                _ => value.as_double()?.partial_cmp(&number.as_double()?),
            }
        }
        (Value::Date(_) | Value::Timestamp(_) | Value::Timestamptz(_), Token::Text(text)) => {
            Some(value.as_timestamp(3)?.cmp(&Value::text(text).as_timestamp(3)?))
        }
        (Value::Time(micros), Token::Text(text)) => Some(micros.cmp(&Value::text(text).as_time()?)),
        (Value::Uuid(bytes), Token::Text(text)) => Some(bytes.cmp(&Value::text(text).as_uuid()?)),
        (_, Token::Text(text)) => Some(value.as_bytes()?.cmp(text.as_bytes())),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admits(filter: &str) -> Result<bool> {
        let user =
            Value::Struct(vec![("name".into(), Value::text("O'Neil")), ("is admin".into(), Value::Boolean(true))]);
        let fields = [
            ("id", Value::Number("9007199254740993")),
            ("user", user),
            ("note", Value::Null),
            ("at", Value::Timestamptz(0)),
        ];
        Filter::parse(filter).unwrap().admits(&Value::Struct(fields.map(|(name, value)| (name.into(), value)).into()))
    }

    #[test]
    fn filters_follow_sql_semantics() {
        for filter in [
            "id > 9007199254740992",
            "id>=1 AND user.name = 'O''Neil'",
            "id < 1 and id < 2 or `user.is admin` = TRUE",
            "note is null and absent is null and id is not null",
            "id not in (1, 2.5) and user.name in ('a', \"O'Neil\")",
            "at <= '1970-01-01'",
        ] {
            assert!(admits(filter).unwrap(), "{filter}");
        }
        for filter in ["note != 'a'", "note not in ('a')", "id = 9007199254740992", "id > 1 and id < 1"] {
            assert!(!admits(filter).unwrap(), "{filter}");
        }
        assert!(admits("user.name > 5").unwrap_err().to_string().contains("cannot compare"));
    }

    #[test]
    fn malformed_filters_are_rejected() {
        for filter in [
            "",
            "a",
            "a =",
            "a = b",
            "a = null",
            "a = 'b",
            "a = 1 and",
            "(a = 1)",
            "a in ()",
            "a is 1",
            "a ! 1",
            "a = 1 b",
        ] {
            assert!(Filter::parse(filter).is_err(), "{filter}");
        }
    }
}
