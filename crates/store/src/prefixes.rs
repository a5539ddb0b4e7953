//! The prefixes of an archive's keys. They tell its objects from others under the same root, such as a nested archive's.

/// Every key of an archive but that of its marker begins with one of these.
pub const DIRECTORIES: [&str; 7] = ["backup/", "control/", "data/", "filters/", "groups/", "index/", "restores/"];

/// The directories of the objects that can be large enough to be uploaded in parts. Each has only one writer.
pub const LARGE_OBJECTS: [&str; 3] = ["backup/data/", "data/", "filters/"];

/// Returns true if the key is in one of the [`LARGE_OBJECTS`] directories.
pub fn may_be_large(key: &str) -> bool {
    LARGE_OBJECTS.iter().any(|directory| key.starts_with(directory))
}

/// Returns true if the key also continues with a topic's directory or a time, which another program's key would not.
pub fn is_own_large_object(key: &str) -> bool {
    let mut names = LARGE_OBJECTS.iter().filter_map(|directory| key.strip_prefix(directory));
    names.any(|name| name.starts_with('_') || name.bytes().take_while(u8::is_ascii_digit).count() == 13)
}
