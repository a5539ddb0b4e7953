//! Creates archives and credentials on the test servers for S3, Azure and GCS, behind the proxy.

use std::fs;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_lc_rs::hmac;
use aws_sdk_s3::config::Credentials;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{
    archive::{minio_endpoint, required_env},
    node::Node,
    proxy::Proxy,
};

/// A cloud provider whose object store a test server emulates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cloud {
    S3,
    Azure,
    Gcs,
}

/// An initialized archive on one cloud's test server, behind a proxy.
pub struct CloudArchive {
    pub cloud: Cloud,
    pub proxy: Proxy,
    /// The `http://HOST:PORT` of the server behind the proxy.
    pub server: String,
    pub url: String,
}

/// The text of a `credentials_file`, and a secret in it that coldlog must never print.
pub struct Login {
    pub text: String,
    pub secret: String,
}

impl CloudArchive {
    pub async fn new(cloud: Cloud) -> Self {
        let (server, root) = match cloud {
            Cloud::S3 => (minio_endpoint(), format!("s3://{}", required_env("COLDLOG_TEST_S3_BUCKET"))),
            Cloud::Azure => (
                azure_field("BlobEndpoint").rsplit_once('/').unwrap().0.into(),
                format!(
                    "abfss://{}@{}.dfs.core.windows.net",
                    required_env("COLDLOG_TEST_AZURE_CONTAINER"),
                    azure_field("AccountName")
                ),
            ),
            Cloud::Gcs => {
                (required_env("STORAGE_EMULATOR_HOST"), format!("gs://{}", required_env("COLDLOG_TEST_GCS_BUCKET")))
            }
        };
        let url = format!("{root}/{:016x}", rand::random::<u64>());
        let remote = Self { cloud, proxy: Proxy::start(&server).await, server, url };
        remote.node().await.run(&["init"]).await.succeeded();
        remote.proxy.reset_traffic();
        remote
    }

    /// Returns a node that has valid credentials for the archive.
    pub async fn node(&self) -> Node {
        self.node_with(&self.login().await.text)
    }

    /// Returns a node whose only credentials are `credentials`, which it reads from a file of that name.
    pub fn node_with(&self, credentials: &str) -> Node {
        let node = self.node_without_credentials().set("stores.default", "credentials_file", "credentials");
        fs::write(node.root().join("credentials"), credentials).unwrap();
        node
    }

    /// Returns a node with no credentials. The caller must add some, or the node would contact a cloud metadata
    /// service.
    pub fn node_without_credentials(&self) -> Node {
        let node = Node::new().env("AWS_ACCESS_KEY_ID", "").env("AWS_SECRET_ACCESS_KEY", "");
        self.with_endpoint(&self.proxy.endpoint(), node.set("stores.default", "url", self.url.as_str()))
    }

    /// Points the node's store at `origin`.
    pub fn with_endpoint(&self, origin: &str, node: Node) -> Node {
        let path = if self.cloud == Cloud::Azure { azure_field("AccountName") } else { String::new() };
        node.set("stores.default", "endpoint", format!("{origin}/{path}"))
    }

    /// Returns new, valid credentials, which differ on each call.
    pub async fn login(&self) -> Login {
        match self.cloud {
            Cloud::S3 => s3_login(&minio_session(None).await),
            Cloud::Azure => azure_sas("rwdl"),
            Cloud::Gcs => {
                let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap().serialize_pem();
                let account = json!({"client_email": "a@b.example", "private_key_id": "1", "private_key": key});
                Login { text: account.to_string(), secret: key.lines().nth(9).unwrap().into() }
            }
        }
    }
}

/// Returns temporary keys from MinIO's STS, restricted by `policy` if one is given.
pub async fn minio_session(policy: Option<Value>) -> Credentials {
    let root =
        Credentials::new(required_env("AWS_ACCESS_KEY_ID"), required_env("AWS_SECRET_ACCESS_KEY"), None, None, "root");
    let config: SdkConfig = aws_config::defaults(BehaviorVersion::latest())
        .credentials_provider(root)
        .region(Region::new(required_env("AWS_REGION")))
        .endpoint_url(minio_endpoint())
        .load()
        .await;
    let request = aws_sdk_sts::Client::new(&config).assume_role().role_arn("arn:minio:iam:::role/coldlog");
    let request = request.role_session_name("test").set_policy(policy.map(|policy| policy.to_string()));
    let keys = request.send().await.unwrap().credentials.unwrap();
    Credentials::new(keys.access_key_id, keys.secret_access_key, Some(keys.session_token), None, "sts")
}

/// Formats temporary S3 keys as a credentials file.
pub fn s3_login(keys: &Credentials) -> Login {
    let id = keys.access_key_id();
    let secret = keys.secret_access_key();
    let token = keys.session_token().unwrap();
    let text =
        format!("[default]\r\naws_access_key_id={id}\r\naws_secret_access_key={secret}\r\naws_session_token={token}");
    Login { text, secret: secret.into() }
}

/// Returns a shared access signature (SAS) for the test container.
pub fn azure_sas(permissions: &str) -> Login {
    let expiry = format!("{}-01-01T00:00:00Z", rand::random_range(3000..9999));
    let container = format!("/blob/{}/{}", azure_field("AccountName"), required_env("COLDLOG_TEST_AZURE_CONTAINER"));
    let signed = format!("{permissions}\n\n{expiry}\n{container}\n\n\n\n2020-12-06\nc\n\n\n\n\n\n\n");
    let key = hmac::Key::new(hmac::HMAC_SHA256, &BASE64_STANDARD.decode(azure_field("AccountKey")).unwrap());
    let signature = BASE64_STANDARD.encode(hmac::sign(&key, signed.as_bytes()));
    let secret: String = url::form_urlencoded::byte_serialize(signature.as_bytes()).collect();
    Login { text: format!("sv=2020-12-06&sr=c&sp={permissions}&se={expiry}&sig={secret}"), secret }
}

fn azure_field(name: &str) -> String {
    let text = required_env("AZURE_STORAGE_CONNECTION_STRING");
    text.split(';').find_map(|field| field.strip_prefix(name)?.strip_prefix('=')).unwrap().into()
}
