//! What to do about a store's error. The stores agree on no codes, so their words are matched.

use coldlog_common::error::{Error, Kind};

/// The first that has a word of the error wins.
const REMEDIES: &[(&[&str], &str)] = &[
    (&["no archive marker"], "if the URL and the mount are right and the store is new, run `coldlog init`"),
    (
        &["another archive", "data only", "another store's", "marker is not"],
        "point the url at this archive's own store",
    ),
    (&["upgrade coldlog"], "install the release that the other sidecars run"),
    (&["nosuchbucket", "containernotfound", "no such bucket"], "make the bucket or container, or correct the url"),
    (&["certificate"], "set ca_file to the store's certificate authority, and use the host name in its certificate"),
    (&["kerberos", "gssapi", "sasl"], "check principal and keytab, krb5.conf, and that libgssapi_krb5 is installed"),
    (&["skewed"], "set this machine's clock"),
    (&["redirect", "authorizationheadermalformed"], "set region to the bucket's own"),
    (&["checksum", "notimplemented"], "for an S3 clone that rejects checksum headers, set checksums = false"),
    (&["storageclass", "storage class"], "set storage_class to one that the store has, or leave it out"),
    (&["kms"], "check the server-side encryption settings, and that these credentials may use that key"),
    (
        &[
            "invalidaccesskeyid",
            "signaturedoesnotmatch",
            "credential",
            "authenticationfailed",
            "failed to authenticate",
            "expiredtoken",
            "http 401",
        ],
        "give valid credentials, in credentials_file or the cloud's usual environment variables",
    ),
    (
        &["denied", "authorization", "forbidden", "http 403"],
        "grant the permissions that docs/stores.md lists for this role",
    ),
    (&["no space", "storagefull", "quota", "read-only"], "free some space there, or mount it writable"),
    (&["in the listing"], "use a store whose listings show writes and deletes at once; coldlog's index depends on it"),
    (&["dns", "lookup address"], "correct the endpoint's host name; an S3 clone may need path_style = true"),
    (&["connect"], "check the endpoint and its port, that the store is running, and any firewall between"),
];

pub fn for_store(check: &str, error: &Error) -> String {
    let text = error.to_string().to_lowercase();
    match (REMEDIES.iter().find(|(words, _)| words.iter().any(|word| text.contains(word))), error.kind) {
        (Some((_, remedy)), _) => (*remedy).into(),
        (None, Kind::TimedOut) => {
            "check the endpoint and the network, or raise request_timeout if the link is slow".into()
        }
        (None, Kind::DataLoss) => {
            "take out any proxy or cache in front of the store, which must return what it is given".into()
        }
        (None, _) => format!("look in the store's own log for the {check} request, and check the url and endpoint"),
    }
}
