//! Finds the temporary objects that crashed writes leave, in the stores that use them.

use coldlog_common::error::Result;

use super::{Store, Unfinished};

/// `names` lists a folder with its temporary names, which the store's own listing hides.
pub async fn temporary_files<F>(store: &dyn Store, prefix: &str, names: impl Fn(String) -> F) -> Result<Vec<Unfinished>>
where
    F: Future<Output = Result<Vec<String>>>,
{
    let mut folders = ["data/", "index/", "control/"].map(String::from).to_vec();
    let mut keys = Vec::new();
    while let Some(folder) = folders.pop() {
        for name in names(folder.clone()).await? {
            if name.ends_with('/') {
                folders.push(format!("{folder}{name}"));
            } else if name.starts_with(prefix) {
                keys.push(format!("{folder}{name}"));
            }
        }
    }
    dated(store, keys).await
}

/// Without those that are gone by now.
pub async fn dated(store: &dyn Store, keys: Vec<String>) -> Result<Vec<Unfinished>> {
    let mut found = Vec::new();
    for key in keys {
        let modified_ms = store.status_if_any(&key).await?.and_then(|status| status.modified_ms);
        found.extend(modified_ms.map(|since_ms| Unfinished { key, upload_id: None, since_ms }));
    }
    Ok(found)
}
