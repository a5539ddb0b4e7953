//! The back end for the services that coldlog reaches through opendal: WebHDFS, OSS, COS, OBS and Swift.
//!
//! opendal falls short of the [`Store`](crate::Store) contract in ways that this module makes up for. It reports a
//! missing bucket as a missing object, writes WebHDFS files in place and unsynced, and leaves the segments of a deleted Swift object.

mod store;
mod swift;
mod transport;
mod webhdfs;

use coldlog_common::{
    error::{Error, Kind, Result, bail, with_causes},
    runtime::blocking,
};
use opendal::{ErrorKind, HttpTransporter, OperationContext, Operator, services};
use opendal_http_transport_reqwest::ReqwestTransport;
use reqwest::redirect::Policy;

pub use self::store::OpendalStore;
use self::{transport::CheckedTransport, webhdfs::WebHdfsWriter};
use crate::{OpendalLocation, OpendalService, RetryPolicy, StoreSettings, failure::external_error, rest};

/// Creates the store. The operator's root is the whole bucket or file system, because opendal would create any other
/// root in WebHDFS.
pub async fn open(
    location: &OpendalLocation,
    settings: &StoreSettings,
    retry_policy: RetryPolicy,
) -> Result<OpendalStore> {
    let location = location.clone();
    let settings = settings.clone();
    blocking(move || {
        let service = location.service;
        let credentials = settings.credentials.as_ref().map(|file| service.parse_credentials(file.text()));
        let mut options = credentials.transpose()?.unwrap_or_default();
        let endpoint = match (service, settings.endpoint) {
            (OpendalService::WebHdfs { uses_tls }, _) => {
                options.extend(
                    location
                        .user
                        .iter()
                        .map(|user| ("user_name", url::form_urlencoded::byte_serialize(user.as_bytes()).collect())),
                );
                format!("{}://{}", if uses_tls { "https" } else { "http" }, location.authority)
            }
            (_, Some(endpoint)) => endpoint,
            (_, None) => {
                bail!(Config, "{location} needs an endpoint; set it in the configuration file's table for this store")
            }
        };
        if service == OpendalService::Obs {
            check_obs_endpoint(&endpoint, &location.authority)?;
        }
        let new_writer = || WebHdfsWriter::new(&endpoint, &location, &options, settings.ca.as_deref(), retry_policy);
        let webhdfs = service.is_webhdfs().then(new_writer).transpose()?;
        options.push(("endpoint", endpoint));
        match service {
            OpendalService::WebHdfs { .. } => {}
            OpendalService::Swift => options.push(("container", location.authority.clone())),
            _ => options.push(("bucket", location.authority.clone())),
        }
        let options = options.into_iter().map(|(key, value)| (key.to_owned(), value));
        let operator = match service {
            OpendalService::WebHdfs { .. } => Operator::from_iter::<services::Webhdfs>(options),
            OpendalService::Oss => Operator::from_iter::<services::Oss>(options),
            OpendalService::Cos => Operator::from_iter::<services::Cos>(options),
            OpendalService::Obs => Operator::from_iter::<services::Obs>(options),
            OpendalService::Swift => Operator::from_iter::<services::Swift>(options),
        };
        let operator = operator.map_err(|error| opendal_error(error).with_kind(Kind::Config).context(&location))?;
        // Only WebHDFS answers a read with a redirect, to a DataNode.
        let redirects = if service.is_webhdfs() { Policy::limited(2) } else { Policy::none() };
        let client = rest::reqwest_client(settings.ca.as_deref(), redirects)?;
        let operator = with_client(operator, client, service, retry_policy);
        Ok(OpendalStore { operator, location, webhdfs, retry_policy })
    })
    .await
}

/// opendal drops an OBS endpoint's port, and adds the bucket only to the host names of Huawei's own cloud.
fn check_obs_endpoint(endpoint: &str, bucket: &str) -> Result<()> {
    let url = crate::parse_endpoint(endpoint)?;
    let host = url.host_str().unwrap_or_default();
    let is_huaweis =
        host.starts_with("obs.") && [".myhuaweicloud.com", ".huawei.com"].iter().any(|end| host.ends_with(end));
    if url.port().is_some() || !is_huaweis && !host.starts_with(&format!("{bucket}.")) {
        bail!(
            Config,
            "an OBS endpoint must have no port, and a host such as obs.REGION.myhuaweicloud.com or one that begins with \
             the bucket's name; for any other endpoint, use an s3:// URL"
        );
    }
    Ok(())
}

fn with_client(
    operator: Operator,
    client: reqwest::Client,
    service: OpendalService,
    retry_policy: RetryPolicy,
) -> Operator {
    let lists_in_xml = matches!(service, OpendalService::Oss | OpendalService::Cos | OpendalService::Obs);
    let transport = CheckedTransport { inner: ReqwestTransport::new(client), retry_policy, lists_in_xml };
    operator.with_context(OperationContext::new().with_http_transport(HttpTransporter::new(transport)))
}

/// Converts an error without its context, which can have a signed URL or a token.
fn opendal_error(error: opendal::Error) -> Error {
    let kind = match error.kind() {
        ErrorKind::NotFound => Kind::NotFound,
        ErrorKind::PermissionDenied if webhdfs::is_temporary(error.message()) => Kind::Unavailable,
        ErrorKind::PermissionDenied | ErrorKind::ConfigInvalid | ErrorKind::Unsupported => Kind::Refused,
        _ => Kind::Unavailable,
    };
    let cause =
        std::error::Error::source(&error).map(|source| format!(": {}", with_causes(source))).unwrap_or_default();
    let converted = external_error(kind, format!("{}: {:.500}{cause}", error.kind(), error.message()));
    if error.kind() == ErrorKind::RateLimited { converted.throttled(None) } else { converted }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use bytes::Bytes;

    use super::*;
    use crate::{
        Credentials, Filter, Location, Store,
        conformance::tests::{assert_conforms, conforms, fresh_prefix, required_env},
    };

    /// Reaches MinIO through opendal's S3 service, which shares its multipart writer with OSS, COS and OBS.
    fn on_minio(bucket: &str) -> OpendalStore {
        let options = [
            ("bucket", bucket.to_owned()),
            ("endpoint", required_env("COLDLOG_TEST_S3_ENDPOINT")),
            ("region", required_env("AWS_REGION")),
            ("access_key_id", required_env("AWS_ACCESS_KEY_ID")),
            ("secret_access_key", required_env("AWS_SECRET_ACCESS_KEY")),
            ("disable_config_load", "true".into()),
            ("disable_ec2_metadata", "true".into()),
        ];
        let operator =
            Operator::from_iter::<services::S3>(options.map(|(key, value)| (key.to_owned(), value))).unwrap();
        let retry_policy = RetryPolicy::new(Duration::from_secs(30));
        let client = rest::reqwest_client(None, Policy::none()).unwrap();
        let operator = with_client(operator, client, OpendalService::Oss, retry_policy);
        let prefix = format!("{}/a b+보관/", fresh_prefix());
        let location = OpendalLocation { service: OpendalService::Oss, authority: bucket.into(), prefix, user: None };
        OpendalStore { operator, location, webhdfs: None, retry_policy }
    }

    async fn assert_refused(store: &dyn Store) {
        for result in [
            store.list("index/", Filter::All).await.map(drop),
            store.put("a", Bytes::new()).await,
            store.delete("a").await,
        ] {
            let error = result.unwrap_err();
            assert_eq!(error.kind, Kind::Refused, "{error}");
        }
    }

    #[tokio::test]
    #[ignore = "needs MinIO: run make test"]
    async fn minio_conforms_through_opendal() {
        assert_refused(&on_minio("never-made")).await;
        assert_eq!(on_minio("never-made").read("a").await.unwrap_err().kind, Kind::Refused);
        let store = on_minio(&required_env("COLDLOG_TEST_S3_BUCKET"));
        assert_conforms(&store, &Location::Opendal(store.location.clone())).await;
    }

    #[tokio::test]
    #[ignore = "needs HDFS: run make test"]
    async fn webhdfs_conforms() {
        let url = format!("{}/{}/a b+보관", required_env("COLDLOG_TEST_WEBHDFS_URL"), fresh_prefix());
        let Ok(Location::Opendal(location)) = Location::parse(&url) else { panic!("{url}") };
        let settings =
            StoreSettings::at(Location::Opendal(OpendalLocation { user: Some("coldlog".into()), ..location }));
        assert_refused(&*crate::open(&settings).await.unwrap()).await;
        conforms(settings).await;
    }

    async fn on_swift(container: &str) -> OpendalStore {
        let mut settings =
            StoreSettings::at(Location::parse(&format!("swift://{container}/{}/a b+보관", fresh_prefix())).unwrap());
        settings.credentials = Some(Credentials::parse(&settings.location, "token=unchecked").unwrap());
        settings.endpoint = Some(required_env("COLDLOG_TEST_SWIFT_ENDPOINT"));
        let Location::Opendal(location) = &settings.location else { unreachable!() };
        open(location, &settings, RetryPolicy::new(Duration::from_secs(30))).await.unwrap()
    }

    #[tokio::test]
    #[ignore = "needs Swift: run make test"]
    async fn swift_conforms() {
        assert_refused(&on_swift("never-made").await).await;
        let store = on_swift("coldlog-test").await;
        assert_conforms(&store, &Location::Opendal(store.location.clone())).await;
    }

    #[tokio::test]
    #[ignore = "needs Swift: run make test"]
    async fn the_segments_of_a_swift_object_stay_until_it_is_deleted() {
        let store = on_swift("coldlog-test").await;
        let parts = || futures::stream::iter([1, 2].map(|byte| Ok(Bytes::from(vec![byte; 8 << 20]))));
        store.put_parts("data/a", Box::pin(parts())).await.unwrap();
        assert!(store.list_unfinished_swift_uploads(i64::MAX).await.unwrap().is_empty());
        // A listing that lags can lack the object.
        let upload = crate::UnfinishedUpload { key: "data/a".into(), upload_id: None, since_ms: 0 };
        store.discard_unfinished(&upload).await.unwrap();
        assert_eq!(store.read("data/a").await.unwrap().len(), 16 << 20);

        store.operator.delete(&store.path("data/a")).await.unwrap();
        assert!(store.list_unfinished().await.unwrap().is_empty(), "a recent upload may still complete");
        let found = store.list_unfinished_swift_uploads(i64::MAX).await.unwrap();
        assert!(found.len() == 1 && found[0].since_ms.abs_diff(coldlog_common::runtime::now_ms()) < 3_600_000);
        store.discard_unfinished(&found[0]).await.unwrap();
        assert!(store.list_unfinished_swift_uploads(i64::MAX).await.unwrap().is_empty());

        store.put_parts("data/a", Box::pin(parts())).await.unwrap();
        store.delete("data/a").await.unwrap();
        assert!(store.list_unfinished_swift_uploads(i64::MAX).await.unwrap().is_empty());
    }

    #[test]
    fn an_obs_endpoint_that_would_lose_its_bucket_or_port_is_refused() {
        for (host, is_accepted) in [
            ("obs.ap-1.myhuaweicloud.com", true),
            ("logs.example.com", true),
            ("obs.example.com", false),
            ("logs.example.com:8443", false),
        ] {
            assert_eq!(check_obs_endpoint(&format!("https://{host}"), "logs").is_ok(), is_accepted, "{host}");
        }
    }

    #[tokio::test]
    async fn each_service_opens_and_its_errors_have_no_secret() {
        for (url, credentials) in [
            ("oss://logs/a", "access_key_id=id\naccess_key_secret=hunter2"),
            ("cos://logs/a", "secret_id=id\nsecret_key=hunter2"),
            ("obs://logs/a", "access_key_id=id\nsecret_access_key=hunter2"),
            ("swift://logs/a", "token=hunter2"),
        ] {
            let mut settings = StoreSettings::at(Location::parse(url).unwrap());
            settings.credentials = Some(Credentials::parse(&settings.location, credentials).unwrap());
            assert!(crate::open(&settings).await.err().unwrap().to_string().contains("needs an endpoint"));
            settings.endpoint = Some("http://logs.localhost".into());
            assert_eq!(crate::open(&settings).await.unwrap().to_string(), url);
        }
        let mut settings = StoreSettings::at(Location::parse("webhdfs://127.0.0.1:1/a").unwrap());
        settings.credentials = Some(Credentials::parse(&settings.location, "delegation=hunter2").unwrap());
        let error = crate::open(&settings).await.unwrap().get("a", None).await.err().unwrap();
        assert!(error.is_transient() && !error.to_string().contains("hunter2"), "{error}");
    }
}
