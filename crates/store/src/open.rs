//! Creates the back end that a store's settings select.

use std::sync::Arc;

use coldlog_common::error::{Error, Kind, Result};

use crate::{Location, RetryPolicy, Store, StoreSettings, directory::DirectoryStore, monitored::MonitoredStore};

/// Opens a store. This sends no request to the store, so it succeeds while the store is down.
///
/// Fails with `Kind::Config` if this build does not include the store's back end.
pub async fn open(settings: &StoreSettings) -> Result<Arc<dyn Store>> {
    let retry_policy = RetryPolicy::new(settings.request_timeout);
    let store: Arc<dyn Store> = match &settings.location {
        Location::Directory(root) => Arc::new(DirectoryStore::new(root, retry_policy)),
        #[cfg(feature = "s3")]
        Location::S3 { bucket, prefix } => {
            Arc::new(crate::s3::S3Store::new(bucket, prefix, settings, retry_policy).await?)
        }
        #[cfg(feature = "azure")]
        Location::Azure(location) => Arc::new(crate::azure::AzureStore::new(location, settings, retry_policy).await?),
        #[cfg(feature = "gcs")]
        Location::Gcs { bucket, prefix } => {
            Arc::new(crate::gcs::GcsStore::new(bucket, prefix, settings, retry_policy).await?)
        }
        #[cfg(feature = "hdfs")]
        Location::Hdfs(hdfs) => Arc::new(crate::hdfs::HdfsStore::new(hdfs, settings.request_timeout).await?),
        #[cfg(feature = "opendal")]
        Location::Opendal(location) => Arc::new(crate::opendal::open(location, settings, retry_policy).await?),
        #[allow(unreachable_patterns, reason = "a build with every back end has no other location")]
        location => return Err(not_built(location)),
    };
    Ok(Arc::new(MonitoredStore::new(store, settings)))
}

fn not_built(location: &Location) -> Error {
    let (name, feature) = match location {
        Location::Directory(_) => unreachable!("the directory back end is always built"),
        Location::S3 { .. } => ("S3", "s3"),
        Location::Azure(_) => ("Azure", "azure"),
        Location::Gcs { .. } => ("GCS", "gcs"),
        Location::Hdfs(_) => ("HDFS", "hdfs"),
        Location::Opendal(_) => ("WebHDFS, OSS, COS, OBS or Swift", "opendal"),
    };
    Error::new(Kind::Config, format!("this build of coldlog does not support {name} stores"))
        .with_advice(&format!("use a default build, or rebuild with `--features {feature}`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_for_a_missing_back_end_names_its_feature() {
        for (url, feature) in [("s3://b", "s3"), ("az://logs", "azure"), ("gs://b", "gcs"), ("hdfs://nn:1", "hdfs")] {
            let error = not_built(&Location::parse(url).unwrap());
            assert_eq!(error.kind, Kind::Config);
            assert!(error.to_string().contains(&format!("`--features {feature}`")), "{error}");
        }
    }
}
