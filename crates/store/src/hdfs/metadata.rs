//! Looks up files and directories on the NameNode. Each function makes one attempt and has no timeout.

use coldlog_common::error::{Error, Kind, Result, bail};
use hdfs_native::{Client, HdfsError, client::FileStatus};

use super::error::hdfs_error;
use crate::StoreFailure;

/// Returns the status of a file or directory, or `None` if it does not exist.
pub async fn file_status(client: &Client, path: &str) -> Result<Option<FileStatus>> {
    match client.get_file_info(path).await {
        Err(HdfsError::FileNotFound(_)) => Ok(None),
        found => Ok(Some(found.map_err(hdfs_error)?)),
    }
}

/// Returns the status of the store's root, and fails with `Refused` if the root is not a directory.
pub async fn root_status(client: &Client, root: &str) -> Result<FileStatus> {
    match file_status(client, root).await? {
        Some(found) if found.isdir => Ok(found),
        _ => Err(Error::new(Kind::Refused, format!("the root directory {root} does not exist"))
            .with_source(StoreFailure::RootMissing)),
    }
}

/// Lists a directory, including its temporary files. A missing directory is empty, provided that the root exists.
pub async fn list_all(client: Client, root: String, directory: String) -> Result<Vec<String>> {
    let entries = client.list_status_iter(&directory, false);
    let mut names = Vec::new();
    while let Some(entry) = entries.next().await {
        let entry = match entry {
            Err(HdfsError::FileNotFound(_)) => return root_status(&client, &root).await.map(|_| Vec::new()),
            entry => entry.map_err(hdfs_error)?,
        };
        // Listing a file returns the file itself.
        let Some(name) = entry.path.strip_prefix(&directory) else {
            bail!(Refused, "the path is a file, not a directory")
        };
        names.push(format!("{name}{}", if entry.isdir { "/" } else { "" }));
    }
    Ok(names)
}
