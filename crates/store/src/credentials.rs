//! Validates and holds a store's credentials. No error or `Debug` output in this module quotes them.

use std::{collections::BTreeMap, fmt};

use coldlog_common::error::{Result, bail};
use zeroize::Zeroizing;

use crate::settings::Location;

/// The text of a `credentials_file`, or credentials that an Iceberg catalog vended. The text is zeroed when dropped.
#[derive(Clone, PartialEq)]
pub struct Credentials {
    text: Zeroizing<String>,
    is_bearer_token: bool,
}

impl Credentials {
    /// Checks that `text` has a form that the store at `location` accepts.
    pub fn parse(location: &Location, text: &str) -> Result<Self> {
        match location {
            Location::S3 { .. } => _ = AwsKeys::parse(text)?,
            // A build without the Azure back end skips this check. Opening the store fails there with its own error.
            Location::Azure(_) => {
                #[cfg(feature = "azure")]
                crate::azure::AzureLogin::parse(text)?;
            }
            Location::Gcs { .. } => check_gcs_service_account(text)?,
            Location::Opendal(location) => _ = location.service.parse_credentials(text)?,
            _ => bail!(Config, "this kind of store does not use a credentials file"),
        }
        Ok(Self { text: Zeroizing::new(text.into()), is_bearer_token: false })
    }

    /// Parses AWS keys for a service other than S3, such as Glue.
    pub fn parse_aws_keys(text: &str) -> Result<Self> {
        AwsKeys::parse(text)?;
        Ok(Self { text: Zeroizing::new(text.into()), is_bearer_token: false })
    }

    /// Returns the keys in the form that the AWS SDK takes. Fails if these credentials are not AWS keys.
    #[cfg(feature = "s3")]
    pub fn aws_keys(&self) -> Result<aws_sdk_s3::config::Credentials> {
        let AwsKeys { id, secret, session_token } = AwsKeys::parse(&self.text)?;
        let session_token = session_token.map(String::from);
        Ok(aws_sdk_s3::config::Credentials::new(id, secret, session_token, None, "credentials_file"))
    }

    /// Creates credentials from an OAuth2 access token for GCS.
    pub fn bearer_token(token: &str) -> Result<Self> {
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            bail!(Config, "the access token has a character that is not printable ASCII");
        }
        Ok(Self { text: Zeroizing::new(token.into()), is_bearer_token: true })
    }

    pub(crate) fn is_bearer_token(&self) -> bool {
        self.is_bearer_token
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials")
    }
}

struct AwsKeys<'a> {
    id: &'a str,
    secret: &'a str,
    session_token: Option<&'a str>,
}

impl<'a> AwsKeys<'a> {
    /// Reads the `default` or only profile of a file like `~/.aws/credentials`, or a list of shell `export` lines.
    fn parse(text: &'a str) -> Result<Self> {
        let mut profiles: BTreeMap<&str, BTreeMap<String, &str>> = BTreeMap::new();
        let mut profile_name = "default";
        for line in text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';'])) {
            if let Some((name, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                profile_name = name.trim();
            } else if let Some((name, value)) = line.trim_start_matches("export ").split_once('=') {
                let value = value.trim().trim_matches(['"', '\'']);
                profiles.entry(profile_name).or_default().insert(name.trim().to_ascii_lowercase(), value);
            }
        }
        let profile = profiles.get("default").or(profiles.values().next().filter(|_| profiles.len() == 1));
        let field = |name: &str| profile?.get(name).copied().filter(|value| !value.is_empty());
        let keys = [field("aws_access_key_id"), field("aws_secret_access_key"), field("aws_session_token")];
        // The SDK would reject a key with an unprintable character, and would quote the key in its error.
        if !keys.iter().flatten().all(|key| key.chars().all(|c| c == ' ' || c.is_ascii_graphic())) {
            bail!(Config, "a key has a character that is not printable ASCII");
        }
        let [Some(id), Some(secret), session_token] = keys else {
            bail!(Config, "the [default] or only profile needs aws_access_key_id and aws_secret_access_key")
        };
        Ok(Self { id, secret, session_token })
    }
}

fn check_gcs_service_account(text: &str) -> Result<()> {
    let json: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    if !["client_email", "private_key", "private_key_id"].iter().all(|name| json[name].is_string()) {
        bail!(Config, "expected a service account's JSON key, with client_email, private_key and private_key_id");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_come_from_the_default_or_only_profile() {
        let keys = "aws_access_key_id = id\n# aws_session_token = old\naws_secret_access_key = a=b";
        let other = "[other]\naws_access_key_id = x\naws_secret_access_key = y\naws_session_token = z";
        let shell = "export AWS_ACCESS_KEY_ID=id\nexport AWS_SECRET_ACCESS_KEY=\"a=b\"";
        for text in [keys, shell, &format!("[prod]\n{keys}"), &format!("{other}\n[default]\n{keys}")] {
            let keys = AwsKeys::parse(text).unwrap();
            assert_eq!((keys.id, keys.secret, keys.session_token), ("id", "a=b", None));
        }
        assert!(AwsKeys::parse(&format!("{other}\n[prod]\n{keys}")).is_err());
    }
}
