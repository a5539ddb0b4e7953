//! Chooses the remedy that `coldlog doctor` prints for a store's error.

use coldlog_common::error::{Error, Kind};
use coldlog_format::segment::marker::MarkerError;
use coldlog_store::StoreFailure;

/// Returns what an operator should do about `error`. `check` is the name of the check that failed.
pub fn for_store(check: &str, error: &Error) -> String {
    let known = error.source_as().copied().map(for_marker).or_else(|| error.source_as().copied().and_then(for_failure));
    match known.or_else(|| for_kind(error.kind)) {
        Some(remedy) => remedy.into(),
        None => format!("look for the {check} request in the store's own log, and check the url and endpoint settings"),
    }
}

fn for_marker(error: MarkerError) -> &'static str {
    match error {
        MarkerError::Missing => "if the URL and the mount are correct and the store is new, run `coldlog init`",
        MarkerError::Invalid | MarkerError::WrongStore => "set url to the location of this archive's store",
        MarkerError::UnsupportedFormat => "install the coldlog release that the other sidecars run",
    }
}

fn for_failure(failure: StoreFailure) -> Option<&'static str> {
    Some(match failure {
        StoreFailure::BucketMissing => "create the bucket or container, or correct the url setting",
        StoreFailure::RootMissing => return None,
        StoreFailure::Certificate => {
            "set ca_file to the store's certificate authority, and use the host name in the store's certificate"
        }
        StoreFailure::Kerberos if cfg!(target_feature = "crt-static") => {
            "this static binary cannot use Kerberos; use the coldlog from the tarball or the .deb"
        }
        StoreFailure::Kerberos => {
            "check kerberos_principal, kerberos_keytab and krb5.conf, and that libgssapi_krb5 is installed"
        }
        StoreFailure::ClockSkew => "correct this machine's clock",
        StoreFailure::WrongRegion => "set region to the region that the bucket is in",
        StoreFailure::Checksum => "for an S3-compatible server that rejects checksum headers, set checksums = false",
        StoreFailure::StorageClass => "set storage_class to a class that the store supports, or remove the setting",
        StoreFailure::Kms => "check the server-side encryption settings, and that the credentials may use the KMS key",
        StoreFailure::Credentials => {
            "provide valid credentials in credentials_file or in the cloud's usual environment variables"
        }
        StoreFailure::AccessDenied => "grant the permissions that docs/reference/stores.md lists for this role",
        StoreFailure::NotWritable => "free some space in the store, or mount it as writable",
        StoreFailure::StaleListing => {
            "use a store whose listings reflect writes and deletes immediately; coldlog's index depends on that"
        }
        StoreFailure::Dns => "correct the endpoint's host name; an S3-compatible server may need path_style = true",
        StoreFailure::Connection => {
            "check the endpoint and its port, that the store is running, and that no firewall blocks the connection"
        }
    })
}

fn for_kind(kind: Kind) -> Option<&'static str> {
    match kind {
        // A `Denied` error without a `StoreFailure` can come from a catalog that fails to provide credentials for a
        // table's store.
        Kind::Denied => for_failure(StoreFailure::Credentials),
        Kind::TimedOut => Some("check the endpoint and the network, or raise request_timeout if the link is slow"),
        Kind::DataLoss => Some("remove any proxy or cache in front of the store; reads must return the bytes written"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(kind: Kind) -> Error {
        Error::new(kind, "it failed")
    }

    #[test]
    fn each_cause_has_its_remedy() {
        let store = |failure| error(Kind::Refused).with_source(failure);
        let marker = |problem| error(Kind::Refused).with_source(problem);
        for (error, expected) in [
            (marker(MarkerError::Missing), "coldlog init"),
            (marker(MarkerError::Invalid), "this archive's store"),
            (marker(MarkerError::WrongStore), "this archive's store"),
            (marker(MarkerError::UnsupportedFormat), "the coldlog release"),
            (store(StoreFailure::BucketMissing), "create the bucket"),
            (store(StoreFailure::Certificate), "set ca_file"),
            (store(StoreFailure::Kerberos), "krb5.conf"),
            (store(StoreFailure::ClockSkew), "clock"),
            (store(StoreFailure::WrongRegion), "set region"),
            (store(StoreFailure::Checksum), "checksums = false"),
            (store(StoreFailure::StorageClass), "set storage_class"),
            (store(StoreFailure::Kms), "server-side encryption"),
            (store(StoreFailure::Credentials), "valid credentials"),
            (store(StoreFailure::AccessDenied), "grant the permissions"),
            (store(StoreFailure::NotWritable), "free some space"),
            (store(StoreFailure::StaleListing), "listings"),
            (store(StoreFailure::Dns), "host name"),
            (store(StoreFailure::Connection), "firewall"),
            (error(Kind::Denied), "valid credentials"),
            (error(Kind::TimedOut), "raise request_timeout"),
            (error(Kind::DataLoss), "proxy or cache"),
            (error(Kind::Refused), "look for the write request"),
        ] {
            let remedy = for_store("write", &error.context("s3://logs/archive"));
            assert!(remedy.contains(expected), "{expected}: {remedy}");
        }
    }

    #[test]
    fn words_in_the_url_do_not_choose_the_remedy() {
        let remedy = for_store("write", &error(Kind::TimedOut).context("s3://kms-connect-logs/archive"));
        assert!(remedy.contains("raise request_timeout"), "{remedy}");
    }
}
