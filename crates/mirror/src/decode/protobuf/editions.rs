//! Rewrites a file that uses Protobuf editions as proto3, because the protox crate does not support editions.
//!
//! The two have nearly the same grammar. Of an edition's features, only field presence and message encoding change
//! how bytes are decoded.

use std::{collections::HashSet, ops::Range};

use coldlog_common::error::{Result, bail};
use prost_reflect::prost_types::{
    DescriptorProto, EnumDescriptorProto, EnumValueDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
    UninterpretedOption,
    field_descriptor_proto::{Label, Type},
};

const KNOWN_EDITIONS: [&str; 2] = ["2023", "2024"];
/// Nesting is limited because the parser is recursive.
const MAX_NESTING: usize = 100;

/// Returns the file with proto3's syntax and the same line numbers, or None if it has no edition.
pub fn as_proto3(source: &str) -> Result<Option<String>> {
    let spans: Vec<Range<usize>> = tokens(source).collect();
    let tokens: Vec<&str> = spans.iter().map(|span| &source[span.clone()]).collect();
    check_nesting(&tokens)?;
    let ["edition", "=", edition, ..] = tokens[..] else { return Ok(None) };
    check_known(edition.trim_matches(['"', '\'']))?;
    let mut rewritten = String::new();
    let mut copied_until = 0;
    let mut is_in_dropped_statement = false;
    for (at, span) in spans.iter().enumerate() {
        let begins_statement = at > 0 && [";", "{", "}"].contains(&tokens[at - 1]);
        // The names that a file reserves, and the files that its options come from, do not affect decoding.
        is_in_dropped_statement |=
            begins_statement && matches!(tokens[at..], ["reserved", _, "," | ";", ..] | ["import", "option", ..]);
        let replacement = match tokens[at..] {
            [token, ..] if is_in_dropped_statement => {
                is_in_dropped_statement = token != ";";
                ""
            }
            _ if at == 0 => "syntax",
            _ if at == 2 => "'proto3'",
            ["export" | "local", "message" | "enum", _, "{", ..] if begins_statement => "",
            ["default", "=", ..] if ["[", ","].contains(&tokens[at - 1]) => "(default)",
            _ => continue,
        };
        rewritten.extend([&source[copied_until..span.start], replacement]);
        copied_until = span.end;
    }
    Ok(Some(rewritten + &source[copied_until..]))
}

/// Fails if the edition is not supported.
pub fn check_known(edition: &str) -> Result<()> {
    if !KNOWN_EDITIONS.contains(&edition) {
        bail!(Invalid, "it uses the Protobuf edition {edition}, which this release does not know");
    }
    Ok(())
}

fn check_nesting(tokens: &[&str]) -> Result<()> {
    let mut depth = 0usize;
    for token in tokens {
        depth = match *token {
            // An option's value can nest with any of these brackets.
            "{" | "<" | "[" => depth + 1,
            "}" | ">" | "]" => depth.saturating_sub(1),
            _ => depth,
        };
        if depth > MAX_NESTING {
            bail!(Invalid, "it is nested over {MAX_NESTING} deep");
        }
    }
    Ok(())
}

/// Returns the byte ranges of the words, strings and symbols, skipping comments.
fn tokens(source: &str) -> impl Iterator<Item = Range<usize>> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut end = 0;
    std::iter::from_fn(move || {
        loop {
            let rest = source[end..].trim_start();
            let start = source.len() - rest.len();
            let first = rest.chars().next()?;
            let (length, is_comment) = match first {
                _ if rest.starts_with("//") => (rest.find('\n'), true),
                _ if let Some(inside) = rest.strip_prefix("/*") => (inside.find("*/").map(|at| at + 4), true),
                '"' | '\'' => (quoted_length(rest, first), false),
                _ if is_word(first) => (rest.find(|c| !is_word(c)), false),
                _ => (Some(first.len_utf8()), false),
            };
            end = start + length.unwrap_or(rest.len());
            if !is_comment {
                return Some(start..end);
            }
        }
    })
}

fn quoted_length(text: &str, quote: char) -> Option<usize> {
    let mut is_escaped = false;
    let closes = |(_, c): &(usize, char)| {
        let closes = *c == quote && !is_escaped;
        is_escaped = *c == '\\' && !is_escaped;
        closes
    };
    text.char_indices().skip(1).find(closes).map(|(at, _)| at + 1)
}

/// The two features that decoding depends on. An inner declaration inherits them.
#[derive(Clone, Copy, Default)]
struct Features {
    has_implicit_presence: bool,
    is_delimited: bool,
}

impl Features {
    fn overridden_by(mut self, options: Option<&[UninterpretedOption]>) -> Self {
        for option in options.unwrap_or_default().iter().filter(|it| it.name.iter().all(|part| !part.is_extension)) {
            let name: Vec<&str> = option.name.iter().map(|part| &*part.name_part).collect();
            let words = match name[..] {
                ["features", _] => option.identifier_value(),
                ["features"] => option.aggregate_value(),
                _ => continue,
            };
            for word in words.split(|c: char| !c.is_ascii_alphabetic() && c != '_') {
                match word {
                    "IMPLICIT" | "EXPLICIT" | "LEGACY_REQUIRED" => self.has_implicit_presence = word == "IMPLICIT",
                    "DELIMITED" | "LENGTH_PREFIXED" => self.is_delimited = word == "DELIMITED",
                    _ => {}
                }
            }
        }
        self
    }
}

/// The full names of the fields that are encoded as groups if their type turns out to be a message.
#[derive(Default)]
pub struct DelimitedFields(HashSet<String>);

impl DelimitedFields {
    /// Sets the presence of a parsed file's fields, and records which fields are delimited.
    pub fn apply_features(&mut self, file: &mut FileDescriptorProto) {
        let features = Features::default().overridden_by(file.options.as_ref().map(|it| &*it.uninterpreted_option));
        begin_enums_with_zero(&mut file.enum_type, &mut file.message_type);
        each_field(file, &mut |name, field, is_in_map| {
            let field_features = features.overridden_by(field.options.as_ref().map(|it| &*it.uninterpreted_option));
            if !field_features.has_implicit_presence && !is_in_map && field.label() != Label::Repeated {
                field.proto3_optional = Some(true);
            }
            if field_features.is_delimited && !is_in_map {
                self.0.insert(name);
            }
        });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Turns the delimited message fields of a compiled file into groups. `is_map` takes a type's full name.
    pub fn make_groups(&self, file: &mut FileDescriptorProto, is_map: impl Fn(&str) -> bool) {
        each_field(file, &mut |name, field, _| {
            if self.0.contains(&name) && field.r#type() == Type::Message && !is_map(field.type_name()) {
                field.set_type(Type::Group);
            }
        });
    }
}

/// Makes zero the first value of each enum. proto3 requires that, and an edition's closed enums do not.
fn begin_enums_with_zero(enums: &mut [EnumDescriptorProto], messages: &mut [DescriptorProto]) {
    for symbols in enums {
        symbols.value.sort_by_key(|symbol| symbol.number() != 0);
        if symbols.value.first().is_none_or(|first| first.number() != 0) {
            let name = Some(format!("{}_0", symbols.name()));
            symbols.value.insert(0, EnumValueDescriptorProto { name, number: Some(0), options: None });
        }
    }
    messages.iter_mut().for_each(|message| begin_enums_with_zero(&mut message.enum_type, &mut message.nested_type));
}

/// Calls `visit` with each field's full name, the field, and whether it is a map's key or value.
fn each_field(file: &mut FileDescriptorProto, visit: &mut impl FnMut(String, &mut FieldDescriptorProto, bool)) {
    fn walk(
        scope: &str,
        message: &mut DescriptorProto,
        visit: &mut impl FnMut(String, &mut FieldDescriptorProto, bool),
    ) {
        let scope = format!("{scope}.{}", message.name());
        let is_map_entry = message.options.as_ref().is_some_and(|options| options.map_entry());
        for field in message.field.iter_mut().chain(&mut message.extension) {
            visit(format!("{scope}.{}", field.name()), field, is_map_entry);
        }
        message.nested_type.iter_mut().for_each(|nested| walk(&scope, nested, visit));
    }
    let package = file.package().to_owned();
    file.extension.iter_mut().for_each(|field| visit(format!("{package}.{}", field.name()), field, false));
    file.message_type.iter_mut().for_each(|message| walk(&package, message, visit));
}
