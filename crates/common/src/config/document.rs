//! Deserializes a configuration file, and turns the position of a mistake into a line number and a key.

use std::{fs::File, io::Read, ops::Range, path::Path};

use serde::de::DeserializeOwned;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::setting::{Mistake, unknown_key};
use crate::error::{Error, Kind, Result, bail};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The text of a configuration file, and the path that it was read from.
pub struct Document<'a> {
    /// The file's path, which errors name.
    pub path: &'a Path,
    /// The file's contents.
    pub text: &'a str,
}

impl Document<'_> {
    /// Deserializes the file as `Sections`, and passes them to `convert`.
    pub fn parse<Sections: DeserializeOwned, T>(
        &self,
        convert: impl FnOnce(Sections) -> Result<T, Mistake>,
    ) -> Result<T> {
        let mut root = DeTable::parse(self.text).map_err(|error| self.syntax_error(&error))?;
        root.get_mut().iter_mut().for_each(|(_, value)| quote_scalars(self.text, value));
        let key_at = |span: &Range<usize>| key_in_table(root.get_ref(), span).unwrap_or_default();
        let sections = Sections::deserialize(toml::Deserializer::from(root.clone())).map_err(|error| {
            let span = error.span().unwrap_or_default();
            Mistake { message: reword_serde_error(error.message(), &key_at(&span)), span }
        });
        sections.and_then(convert).map_err(|Mistake { span, message }| self.error(&span, &key_at(&span), &message))
    }

    /// Returns the directory that relative paths in the file start from.
    pub fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// Returns the number of the line on which `span` starts, counting from 1.
    pub fn line_number(&self, span: &Range<usize>) -> usize {
        self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count() + 1
    }

    fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let span = error.span().unwrap_or_default();
        let line = self.text.lines().nth(self.line_number(&span) - 1).unwrap_or_default();
        let key = line.split_once('=').map(|(key, _)| key.trim()).filter(|key| !may_be_secret(key));
        let mut message = error.message().trim().replace('\n', "; ");
        // A curly quote or a non-breaking space looks correct in an editor.
        if let Some(symbol) = line.chars().find(|c| !c.is_ascii() && !c.is_alphanumeric()) {
            message += &format!("; the line contains U+{:04X}, so retype its spaces and quotes", u32::from(symbol));
        }
        self.error(&span, key.unwrap_or_default(), &message)
    }

    fn error(&self, span: &Range<usize>, key: &str, message: &str) -> Error {
        let separator = if key.is_empty() { "" } else { ": " };
        let line = self.line_number(span);
        Error::new(Kind::Config, format!("{}, line {line}: {key}{separator}{message}", self.path.display()))
    }
}

/// Replaces numbers and booleans with their text in the file. A topic named `2024_01` must not become `202401`.
fn quote_scalars<'a>(file: &'a str, value: &mut Spanned<DeValue<'a>>) {
    let span = value.span();
    match value.get_mut() {
        scalar @ (DeValue::Integer(_) | DeValue::Float(_) | DeValue::Boolean(_)) => {
            *scalar = DeValue::String(file.get(span).unwrap_or_default().into());
        }
        DeValue::Array(items) => items.iter_mut().for_each(|item| quote_scalars(file, item)),
        DeValue::Table(table) => table.iter_mut().for_each(|(_, value)| quote_scalars(file, value)),
        DeValue::String(_) | DeValue::Datetime(_) => {}
    }
}

/// Returns the dotted name of the innermost key whose name or value is at `span`.
fn key_in_table(table: &DeTable, span: &Range<usize>) -> Option<String> {
    table.iter().find_map(|(key, value)| match key_in_value(value, span) {
        Some(inner) if !inner.is_empty() => Some(format!("{}.{inner}", key.get_ref())),
        inner => (inner.is_some() || key.span() == *span).then(|| key.get_ref().to_string()),
    })
}

fn key_in_value(value: &Spanned<DeValue>, span: &Range<usize>) -> Option<String> {
    let inner = match value.get_ref() {
        DeValue::Table(table) => key_in_table(table, span),
        DeValue::Array(items) => items.iter().find_map(|item| key_in_value(item, span)),
        _ => None,
    };
    inner.or_else(|| (value.span() == *span).then(String::new))
}

/// Replaces serde's message, because that message names Rust types and quotes values that may be secrets.
fn reword_serde_error(message: &str, key: &str) -> String {
    if let Some((unknown, choices)) = message.strip_prefix("unknown field `").and_then(|rest| rest.split_once('`')) {
        unknown_key(unknown, choices.split('`').skip(1).step_by(2))
    } else if message.ends_with("expected a sequence") {
        format!("each entry must begin with [[{key}]], in double brackets")
    } else if message.starts_with("invalid ") {
        format!("this must be a table, which begins with [{key}]")
    } else {
        message.into()
    }
}

/// Returns true if `text` looks like a key or a token: a long run of letters and digits, which paths seldom have.
pub(super) fn may_be_secret(text: &str) -> bool {
    let is_random = |run: &str| run.len() >= 16 && run.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase());
    text.contains(['=', '{', '\n']) || !text.contains('.') && text.split([' ', '_', '-']).any(is_random)
}

/// Reads a text file, and converts its line ends to `\n`. The file must be UTF-8, unless a byte order mark shows that
/// it is UTF-16. This call blocks.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        bail!(Config, "the file is larger than {} MiB; check that the path is right", MAX_FILE_BYTES >> 20);
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        bail!(Config, "the file is not UTF-8 text; save it as UTF-8");
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
