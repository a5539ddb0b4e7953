//! Reads TOML tables key by key, so that each complaint has the file, the line and the key.

use std::{
    fmt::Display,
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
};

use coldlog_common::{
    error::{Context, Error, Kind, Result, bail},
    units::advice,
};
use toml::{
    Spanned,
    de::{DeString, DeTable, DeValue},
};

pub struct Document<'a> {
    pub path: &'a Path,
    pub text: &'a str,
}

pub struct Table<'a> {
    document: &'a Document<'a>,
    /// Empty at the top, and otherwise with a trailing dot.
    prefix: String,
    span: Range<usize>,
    entries: DeTable<'a>,
    known: Vec<&'static str>,
}

impl<'a> Document<'a> {
    pub fn root(&'a self) -> Result<Table<'a>> {
        let root = DeTable::parse(self.text).map_err(|error| {
            let span = error.span().unwrap_or(0..0);
            let line = self.text.lines().nth(self.line_of(&span) - 1).unwrap_or_default();
            let key = line.split_once('=').map(|(key, _)| key.trim()).filter(|key| !may_be_secret(key));
            let key = key.map(|key| format!("{key}: ")).unwrap_or_default();
            // What a word processor or a web page puts in looks right, and is not.
            let lookalike = line.chars().find(|c| !c.is_ascii() && (c.is_whitespace() || "“”‘’＝".contains(*c)));
            let hint = lookalike
                .map(|c| format!("; the line has U+{:04X}, so type its spaces and quotes again", u32::from(c)));
            self.error(
                &span,
                format_args!("{key}{}{}", error.message().trim().replace('\n', "; "), hint.unwrap_or_default()),
            )
        })?;
        Ok(Table { document: self, prefix: String::new(), span: 0..0, entries: root.into_inner(), known: Vec::new() })
    }

    fn line_of(&self, span: &Range<usize>) -> usize {
        self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1
    }

    fn error(&self, span: &Range<usize>, message: impl Display) -> Error {
        Error::new(Kind::Config, format!("{}, line {}: {message}", self.path.display(), self.line_of(span)))
    }
}

impl<'a> Table<'a> {
    /// A string, number or boolean, given to `parse` as text: people quote what needs no quotes.
    pub fn value<T>(&mut self, key: &'static str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        self.take(key).map(|value| self.parse(key, &value, parse)).transpose()
    }

    /// An array of such values, or one alone.
    pub fn list<T>(&mut self, key: &'static str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<Vec<T>>> {
        let Some(value) = self.take(key) else { return Ok(None) };
        let items = match value.get_ref() {
            DeValue::Array(items) => &items[..],
            _ => std::slice::from_ref(&value),
        };
        items.iter().map(|item| self.parse(key, item, &parse)).collect::<Result<_>>().map(Some)
    }

    /// A table whose keys are the operator's own, in the file's order. The keys of tables inside it are joined by dots.
    pub fn pairs<T>(&mut self, key: &'static str, parse: impl Fn(&str, &str) -> Result<T>) -> Result<Vec<T>> {
        let mut table = self.table(key)?;
        let mut nested = vec![(String::new(), std::mem::take(&mut table.entries))];
        let mut leaves = Vec::new();
        while let Some((prefix, entries)) = nested.pop() {
            for (name, value) in entries {
                let name = format!("{prefix}{}", name.get_ref());
                match value.get_ref() {
                    DeValue::Table(entries) => nested.push((name + ".", entries.clone())),
                    _ => leaves.push((name, value)),
                }
            }
        }
        leaves.sort_by_key(|(_, value)| value.span().start);
        leaves.iter().map(|(name, value)| table.parse(name, value, |text| parse(name, text))).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    fn parse<T>(&self, key: &str, value: &Spanned<DeValue>, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        let text = match value.get_ref() {
            DeValue::String(text) => text.trim().to_owned(),
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            DeValue::Boolean(truth) => truth.to_string(),
            other => {
                return Err(self.wrong(
                    key,
                    &value.span(),
                    format_args!("should be one value, not a {}", other.type_str()),
                ));
            }
        };
        parse(&text).map_err(|error| self.wrong(key, &value.span(), error))
    }

    pub fn text(&mut self, key: &'static str) -> Result<Option<String>> {
        self.value(key, |text| Ok(text.to_owned()))
    }

    /// A path, which if relative is taken from the file's own folder.
    pub fn path(&self, text: &str) -> PathBuf {
        self.document.path.parent().unwrap_or(Path::new("")).join(text)
    }

    /// The text of the file that the value names, without a byte order mark or blank ends. It may be a secret, so
    /// `parse` must not quote it. The whole configuration is read again and again, so a changed file takes effect.
    pub fn file<T>(&mut self, key: &'static str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let folder = self.path("");
        self.value(key, |name| {
            let path = folder.join(name);
            match read_text(&path) {
                // Naming the file would show a secret that was pasted in place of its name.
                Err(_) if may_be_secret(name) => bail!(Config, "it should name a file that can be read"),
                text => text.and_then(|text| parse(text.trim())).context(path.display()),
            }
        })
    }

    /// `[[key]]` tables, in order.
    pub fn tables(&mut self, key: &'static str) -> Result<Vec<Self>> {
        let Some(value) = self.take(key) else { return Ok(Vec::new()) };
        let span = value.span();
        match value.into_inner() {
            DeValue::Array(items) => items.into_iter().map(|item| self.child(key, item)).collect(),
            _ => Err(self.wrong(key, &span, format_args!("each should begin with [[{key}]], in double brackets"))),
        }
    }

    pub fn line(&self) -> usize {
        self.document.line_of(&self.span)
    }

    /// An absent table is an empty one.
    pub fn table(&mut self, key: &'static str) -> Result<Self> {
        let value = self.take(key).unwrap_or_else(|| Spanned::new(self.span.clone(), DeValue::Table(DeTable::new())));
        self.child(key, value)
    }

    /// The tables inside one whose keys are the operator's own names.
    pub fn named_tables(mut self) -> Result<Vec<(String, Self)>> {
        let entries = std::mem::take(&mut self.entries);
        let named = |(name, value): (Spanned<DeString>, _)| {
            let span = name.span();
            let name = name.get_ref();
            if !(1..=64).contains(&name.len()) || !name.bytes().all(|c| c.is_ascii_alphanumeric() || b"_-".contains(&c))
            {
                return Err(self.wrong(name, &span, "a name has 1 to 64 of `a-z A-Z 0-9 _ -`"));
            }
            Ok((name.to_string(), self.child(name, value)?))
        };
        entries.into_iter().map(named).collect()
    }

    /// Refuses keys that belong to another kind of table, and never suggests them.
    pub fn refuse(&self, keys: &[&str], why: impl Display) -> Result<()> {
        match self.entries.iter().find(|(key, _)| keys.contains(&&**key.get_ref())) {
            Some((key, value)) => Err(self.wrong(key.get_ref(), &value.span(), why)),
            None => Ok(()),
        }
    }

    /// Refuses any key that was not asked for.
    pub fn finish(&self) -> Result<()> {
        let Some(key) = self.entries.keys().min_by_key(|key| key.span().start) else { return Ok(()) };
        let advice = advice(&key.get_ref().replace("bytes", "size"), self.known.iter().copied());
        Err(self.wrong(key.get_ref(), &key.span(), format_args!("unknown key; {advice}")))
    }

    /// A complaint about the table as a whole.
    pub fn error(&self, message: impl Display) -> Error {
        self.document.error(&self.span, format_args!("{}: {message}", self.prefix.trim_end_matches('.')))
    }

    pub fn take(&mut self, key: &'static str) -> Option<Spanned<DeValue<'a>>> {
        self.known.push(key);
        self.entries.remove(key)
    }

    fn child(&self, key: &str, value: Spanned<DeValue<'a>>) -> Result<Self> {
        let span = value.span();
        let prefix = format!("{}{key}.", self.prefix);
        match value.into_inner() {
            DeValue::Table(entries) => Ok(Self { document: self.document, prefix, span, entries, known: Vec::new() }),
            _ => Err(self.wrong(key, &span, format_args!("should be a table, begun by [{}{key}]", self.prefix))),
        }
    }

    fn wrong(&self, key: &str, span: &Range<usize>, message: impl Display) -> Error {
        self.document.error(span, format_args!("{}{key}: {message}", self.prefix))
    }
}

/// Keys and tokens are long runs of letters and digits, which paths and settings seldom have.
fn may_be_secret(text: &str) -> bool {
    let is_random = |run: &str| run.len() >= 16 && run.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase());
    text.contains(['=', '{', '\n']) || !text.contains('.') && text.split([' ', '_', '-']).any(is_random)
}

/// As editors save it: UTF-8, or UTF-16 with a byte order mark, and with any kind of line end.
pub fn read_text(path: &Path) -> Result<String> {
    const MAX_BYTES: u64 = 16 << 20;
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().map(|pair| unit(*pair)).collect::<Vec<_>>()).ok()
    };
    let text = match &bytes[..] {
        _ if bytes.len() as u64 > MAX_BYTES => bail!(Config, "it is over {} MiB", MAX_BYTES >> 20),
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let Some(text) = text else { bail!(Config, "it is not UTF-8 text; save it as that") };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
