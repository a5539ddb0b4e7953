//! Compiles a `.proto` file from the registry, and finds a message in it by a record's message indexes.

use std::collections::{HashMap, HashSet};

use coldlog_common::error::{Context, Error, Kind, Result, bail};
use prost_reflect::{
    DescriptorPool, FieldDescriptor, FileDescriptor, MessageDescriptor,
    prost_types::{
        DescriptorProto, EnumDescriptorProto, EnumOptions, FieldDescriptorProto, FileDescriptorProto, MessageOptions,
        field_descriptor_proto::{Label, Type},
    },
};
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use super::{built_in, descriptor, editions, editions::DelimitedFields};

/// The prefix that marks a field's JSON name as holding its original name. See `disambiguate_field_names`.
const ORIGINAL_NAME_PREFIX: char = '=';

/// A resolver for the parsed files from the registry, which falls back to the built-in files.
struct Files(HashMap<String, FileDescriptorProto>);

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        match self.0.get(name) {
            Some(parsed) => Ok(File::from_file_descriptor_proto(parsed.clone())),
            None => {
                File::from_source(name, &built_in::source(name).ok_or_else(|| protox::Error::file_not_found(name))?)
            }
        }
    }
}

fn compile_error(error: impl std::fmt::Display) -> Error {
    Error::new(Kind::Invalid, format!("it does not compile: {error}"))
}

/// Compiles the file `name`. `sources` has its text and that of its registered imports, by name.
pub fn compile(name: &str, sources: HashMap<String, String>) -> Result<FileDescriptor> {
    let mut files = HashMap::new();
    let mut delimited = DelimitedFields::default();
    let google = GoogleFileResolver::new();
    for (name, source) in sources.into_iter().filter(|(name, _)| google.open_file(name).is_err()) {
        let parsed = parse(&name, &source, &mut delimited).context(&name)?;
        files.insert(name, parsed);
    }
    let mut resolver = ChainFileResolver::new();
    resolver.add(google);
    resolver.add(Files(files));
    let mut compiler = protox::Compiler::with_file_resolver(resolver);
    let mut pool = compiler.open_file(name).map_err(compile_error)?.descriptor_pool();
    if !delimited.is_empty() {
        let is_map =
            |name: &str| pool.get_message_by_name(name.trim_start_matches('.')).is_some_and(|it| it.is_map_entry());
        let mut files: Vec<_> = pool.file_descriptor_protos().cloned().collect();
        files.iter_mut().for_each(|file| delimited.make_groups(file, is_map));
        pool = DescriptorPool::new();
        pool.add_file_descriptor_protos(files).map_err(compile_error)?;
    }
    pool.get_file_by_name(name).ok_or_else(|| compile_error("it is missing"))
}

fn parse(name: &str, source: &str, delimited: &mut DelimitedFields) -> Result<FileDescriptorProto> {
    let (mut file, has_edition) = match descriptor::parse(source)? {
        Some(parsed) => parsed,
        None => parse_text(name, source)?,
    };
    file.name = Some(name.into());
    (file.source_code_info, file.service) = Default::default();
    file.message_type.iter_mut().for_each(mark_map_entries);
    file.message_type.iter_mut().for_each(disambiguate_field_names);
    if has_edition {
        delimited.apply_features(&mut file);
    }
    file.options = None;
    file.message_type.iter_mut().for_each(remove_options);
    remove_leaf_options(&mut file.extension, &mut file.enum_type);
    Ok(file)
}

/// Returns the file, and whether it has an edition.
fn parse_text(name: &str, source: &str) -> Result<(FileDescriptorProto, bool)> {
    let proto3 = editions::as_proto3(source)?;
    let parsed = File::from_source(name, proto3.as_deref().unwrap_or(source)).map_err(compile_error)?;
    let mut file = parsed.file_descriptor_proto().clone();
    file.message_type.iter_mut().for_each(put_generated_entries_last);
    Ok((file, proto3.is_some()))
}

/// Moves the entry messages that the parser generates for `map<K, V>` behind the other nested messages.
///
/// A record's message indexes count only the messages that are written out in the schema's text. By default,
/// Confluent's serializers register a text that has its map entries written out.
fn put_generated_entries_last(message: &mut DescriptorProto) {
    message.nested_type.sort_by_key(|nested| nested.options.as_ref().is_some_and(MessageOptions::map_entry));
    message.nested_type.iter_mut().for_each(put_generated_entries_last);
}

/// Marks a message as a map entry if it has the `map_entry` option and valid key and value fields.
fn mark_map_entries(message: &mut DescriptorProto) {
    message.nested_type.iter_mut().for_each(mark_map_entries);
    let has_key_and_value = matches!(&message.field[..], [key, value] if is_map_key(key) && is_single(value, 2));
    if let Some(options) = &mut message.options {
        let mut given = options.uninterpreted_option.iter().filter(|option| option.identifier_value() == "true");
        let is_explicit = given.any(|option| matches!(&option.name[..], [name] if name.name_part == "map_entry"));
        options.map_entry = Some(has_key_and_value && (is_explicit || options.map_entry()));
    }
}

/// Renames fields whose names differ only in case or underscores, which protoc accepts and the prost-reflect crate
/// rejects. Each field's original name is stored as its JSON name.
fn disambiguate_field_names(message: &mut DescriptorProto) {
    message.nested_type.iter_mut().for_each(disambiguate_field_names);
    let mut taken = HashSet::new();
    for field in &mut message.field {
        field.json_name = Some(format!("{ORIGINAL_NAME_PREFIX}{}", field.name()));
        if !taken.insert(field.name().replace('_', "").to_lowercase()) {
            field.name = Some(format!("{}-{}", field.name(), field.number()));
        }
    }
}

/// Returns the field's name in its `.proto` file.
pub fn field_name(field: &FieldDescriptor) -> &str {
    field.json_name().strip_prefix(ORIGINAL_NAME_PREFIX).unwrap_or(field.name())
}

fn is_single(field: &FieldDescriptorProto, number: i32) -> bool {
    field.number() == number && field.label() != Label::Repeated
}

/// Returns true if the field is a valid map key. The decoder panics on a key of any other type.
fn is_map_key(field: &FieldDescriptorProto) -> bool {
    is_single(field, 1)
        && field.type_name().is_empty()
        && !matches!(field.r#type(), Type::Double | Type::Float | Type::Bytes | Type::Group)
}

/// Removes all options except `map_entry`. No other option affects decoding, and a custom one may be declared in a file
/// that was never registered.
fn remove_options(message: &mut DescriptorProto) {
    let map_entry = message.options.as_ref().and_then(|options| options.map_entry);
    message.options = Some(MessageOptions { map_entry, ..MessageOptions::default() });
    message.oneof_decl.iter_mut().for_each(|oneof| oneof.options = None);
    message.extension_range.iter_mut().for_each(|range| range.options = None);
    message.nested_type.iter_mut().for_each(remove_options);
    remove_leaf_options(&mut message.field, &mut message.enum_type);
    remove_leaf_options(&mut message.extension, &mut []);
}

fn remove_leaf_options(fields: &mut [FieldDescriptorProto], enums: &mut [EnumDescriptorProto]) {
    for field in fields {
        field.options = None;
        // A field that is not set is null, whatever its default.
        field.default_value = None;
    }
    for symbols in enums {
        symbols.options = Some(EnumOptions { allow_alias: Some(true), ..EnumOptions::default() });
        symbols.value.iter_mut().for_each(|symbol| symbol.options = None);
    }
}

/// Finds the message at these indexes: first among the file's messages, and then among those nested in each.
pub fn message(file: &FileDescriptor, indexes: &[usize]) -> Result<MessageDescriptor> {
    let child = |parent: MessageDescriptor, at: &usize| parent.child_messages().nth(*at);
    let found =
        indexes.split_first().and_then(|(first, rest)| rest.iter().try_fold(file.messages().nth(*first)?, child));
    match found.filter(|message| !message.is_map_entry()) {
        Some(message) => Ok(message),
        None => bail!(Invalid, "its schema has no message at {indexes:?}"),
    }
}
