//! Adds advice to the errors that REST catalogs are known to return.

use coldlog_common::error::{Kind, Result};

use crate::http::Reply;

pub const USE_OPERATOR_CREDENTIALS: &str = "turn on STS in the catalog's storage settings, or set \
    vended_credentials = false in [catalog] and give [warehouse] the store's url and credentials_file";

/// Each entry holds text to find in the reply's body, the kind of failure that it indicates, and the advice.
const KNOWN_ERRORS: [(&str, Kind, &str); 5] = [
    // Polaris sends this if the store has no STS (security token service) to issue temporary credentials.
    ("Credential vending was requested", Kind::Denied, USE_OPERATOR_CREDENTIALS),
    ("MissingOrInvalidRealm", Kind::Denied, "name the realm in [catalog], as in headers.Polaris-Realm = \"POLARIS\""),
    // Lakekeeper sends these two with 409, which otherwise means that another writer came first.
    ("FailedToSetProperties", Kind::Config, "remove that property from the table's properties in [[tables]]"),
    ("LocationAlreadyTaken", Kind::Refused, "drop and purge the table that has this location, or use another name"),
    // AWS sends this if the request has no signature.
    ("Missing Authentication Token", Kind::Denied, "set signing_name and signing_region in [catalog]"),
];

/// Returns a successful reply, or else its error, with advice if the error is a known one.
pub fn checked(reply: Reply) -> Result<Reply> {
    let Some(error) = reply.failure() else { return Ok(reply) };
    let body = String::from_utf8_lossy(&reply.body);
    match KNOWN_ERRORS.into_iter().find(|(words, ..)| !error.is_transient() && body.contains(words)) {
        Some((_, kind, advice)) => Err(error.with_kind(kind).with_advice(advice)),
        None => Err(error),
    }
}
