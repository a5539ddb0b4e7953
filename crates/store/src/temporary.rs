//! Handles the temporary objects that the directory, HDFS, WebHDFS and GCS back ends write during an upload.

use coldlog_common::{
    error::{Context, Result},
    runtime,
};

use crate::{Filter, NameVisitor, Store, UnfinishedUpload, prefixes};

const TEMPORARY_PREFIX: &str = ".tmp-";

/// Returns a new, random name for a temporary file.
pub fn new_name() -> String {
    format!("{TEMPORARY_PREFIX}{:016x}", runtime::random())
}

/// Visits the names that the filter selects, except those of temporary files.
pub fn visit_published(names: &[String], filter: Filter<'_>, visit: NameVisitor<'_>) {
    names
        .iter()
        .filter(|name| !name.starts_with(TEMPORARY_PREFIX))
        .for_each(|name| filter.visit_if_selected(name, visit));
}

/// Finds the temporary files anywhere in the archive's directories. `list_all` must list one directory, including the
/// temporary files that `Store::list` hides.
pub async fn find_files<F>(store: &dyn Store, list_all: impl Fn(String) -> F) -> Result<Vec<UnfinishedUpload>>
where
    F: Future<Output = Result<Vec<String>>>,
{
    let mut directories = prefixes::DIRECTORIES.map(String::from).to_vec();
    let mut keys = Vec::new();
    while let Some(directory) = directories.pop() {
        for name in list_all(directory.clone()).await.context(&directory)? {
            if name.ends_with('/') {
                directories.push(format!("{directory}{name}"));
            } else if name.starts_with(TEMPORARY_PREFIX) {
                keys.push(format!("{directory}{name}"));
            }
        }
    }
    with_modification_times(store, keys).await
}

/// Looks up when each temporary object was last written, and skips the objects that no longer exist.
pub async fn with_modification_times(store: &dyn Store, keys: Vec<String>) -> Result<Vec<UnfinishedUpload>> {
    let mut uploads = Vec::new();
    for key in keys {
        let modified_ms = store.status_if_exists(&key).await.context(&key)?.and_then(|status| status.modified_ms);
        uploads.extend(modified_ms.map(|since_ms| UnfinishedUpload { key, upload_id: None, since_ms }));
    }
    Ok(uploads)
}
