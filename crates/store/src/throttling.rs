//! Distinguishes a store that is throttling requests from a store that is down.

use std::time::Duration;

use coldlog_common::{
    error::{Error, Kind},
    runtime,
};

use crate::failure::external_error;

/// The error codes that mean throttling in S3, S3-compatible servers, Azure and GCS. Any code that contains "Throttl"
/// also counts, such as those of KMS.
const THROTTLING_CODES: [&str; 9] = [
    "SlowDown",
    "RequestLimitExceeded",
    "BandwidthLimitExceeded",
    "TooManyRequests",
    "TooManyRequestsException",
    "ServerBusy",
    "OperationTimedOut",
    "rateLimitExceeded",
    "userRateLimitExceeded",
];
/// The prefixes of error codes that look like throttling but mean an outage. MinIO sends them when it has lost its
/// quorum or has not started.
const OUTAGE_CODE_PREFIXES: [&str; 3] = ["SlowDownRead", "SlowDownWrite", "XMinio"];

/// The parts of an HTTP error reply that show whether it is throttling.
pub struct ErrorReply<'a> {
    pub status: u16,
    /// The server's error code, which is empty if the reply has none.
    pub code: &'a str,
    pub message: &'a str,
    pub retry_after: Option<Duration>,
}

impl ErrorReply<'_> {
    /// Creates the error for this reply. It has the given kind unless the reply is throttling.
    pub fn to_error(&self, kind: Kind, message: String) -> Error {
        let error = external_error(kind, message);
        if self.is_throttling() { error.throttled(self.retry_after) } else { error }
    }

    fn is_throttling(&self) -> bool {
        if self.status == 429 || THROTTLING_CODES.contains(&self.code) || self.code.contains("Throttl") {
            return true;
        }
        // A 503 alone is not enough, because a load balancer also sends it when no server is up.
        let asks_to_wait =
            self.retry_after.is_some() || self.message.to_ascii_lowercase().contains("reduce your request rate");
        self.status == 503 && asks_to_wait && !OUTAGE_CODE_PREFIXES.iter().any(|code| self.code.starts_with(code))
    }
}

/// Returns the delay that a reply's headers ask for. `Retry-After` holds either seconds or a date.
pub fn retry_after<'a>(header: impl Fn(&'static str) -> Option<&'a str>) -> Option<Duration> {
    let in_milliseconds = ["x-amz-retry-after", "x-ms-retry-after-ms"];
    if let Some(milliseconds) = in_milliseconds.into_iter().find_map(|name| header(name)?.trim().parse().ok()) {
        return Some(Duration::from_millis(milliseconds));
    }
    let text = header("retry-after")?.trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    Some(Duration::from_millis(u64::try_from(parse_http_date_ms(text)? - runtime::now_ms()).unwrap_or(0)))
}

/// Parses the date in an HTTP header into milliseconds since the Unix epoch.
pub fn parse_http_date_ms(text: &str) -> Option<i64> {
    Some(jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?.as_millisecond())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn throttling_is_distinguished_from_an_outage() {
        let a_minute = Some(Duration::from_secs(60));
        for (status, code, message, retry_after, expected) in [
            (503, "SlowDown", "", None, true),
            (200, "SlowDown", "", None, true),
            (400, "ThrottlingException", "", None, true),
            (400, "KMS.ThrottlingException", "", None, true),
            (503, "ServiceUnavailable", "Reduce your request rate.", None, true),
            (503, "ServerBusy", "", None, true),
            (500, "OperationTimedOut", "", None, true),
            (429, "", "", None, true),
            (503, "", "", a_minute, true),
            (503, "", "", None, false),
            (503, "SlowDownWrite", "please reduce your request rate", a_minute, false),
            (503, "XMinioServerNotInitialized", "", a_minute, false),
            (500, "InternalError", "", None, false),
            (403, "AccessDenied", "", a_minute, false),
        ] {
            let error = ErrorReply { status, code, message, retry_after }.to_error(Kind::Refused, String::new());
            assert_eq!((error.is_throttled(), error.is_transient()), (expected, expected), "{status} {code}");
        }
    }

    #[test]
    fn retry_after_is_read_in_each_form() {
        let parse = |name: &str, value: &'static str| retry_after(|asked| (asked == name).then_some(value));
        assert_eq!(parse("retry-after", "7"), Some(Duration::from_secs(7)));
        assert_eq!(parse("x-amz-retry-after", "250"), Some(Duration::from_millis(250)));
        assert_eq!(parse("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), Some(Duration::ZERO));
        assert!(parse("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT") > Some(Duration::from_secs(3600)));
        assert_eq!(parse("retry-after", "-1"), None);
    }
}
