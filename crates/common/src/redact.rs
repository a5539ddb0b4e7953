//! Hides the parts of a URL that may be secret: its user info and its query.
//!
//! This module scans the text instead of parsing the URL, because a URL that is quoted in an error often does not
//! parse.

use std::borrow::Cow;

const HIDDEN: &str = "***";
/// In URLs with these schemes, the text before the `@` is a container's name, not a user's.
const AZURE_SCHEMES: [&str; 3] = ["abfs", "abfss", "az"];
/// Secrets that people paste with no URL around them: a SAS token, and the fields of a connection string.
const SECRET_FIELDS: [&str; 4] = ["sig=", "accountkey=", "sharedaccesssignature=", "password="];
const OPENING_PUNCTUATION: [char; 4] = ['\'', '`', '(', '['];
/// The characters that are not treated as part of a URL when they end a word. The backslash is included so that an
/// escaped quote in JSON stays escaped.
const CLOSING_PUNCTUATION: [char; 9] = ['\'', '`', ')', ']', ',', '.', ':', ';', '\\'];

/// Redacts each URL in a message or a log line. JSON stays valid.
pub fn text(text: &str) -> Cow<'_, str> {
    if !text.contains(['@', '?', '=']) {
        return text.into();
    }
    let is_separator = |c: char| c.is_whitespace() || c.is_control() || c == '"';
    let mut redacted = String::with_capacity(text.len());
    for piece in text.split_inclusive(is_separator) {
        let unopened = piece.trim_start_matches(OPENING_PUNCTUATION);
        let word = unopened.trim_end_matches(is_separator).trim_end_matches(CLOSING_PUNCTUATION);
        redacted.push_str(&piece[..piece.len() - unopened.len()]);
        redacted.push_str(&value(word));
        redacted.push_str(&unopened[word.len()..]);
    }
    redacted.into()
}

/// Redacts the secrets in the value of a flag or a setting. Unlike [`text`], this treats its input as one URL, so a
/// secret may contain spaces and quotes.
pub fn value(value: &str) -> String {
    let start = value.find("://").map_or(0, |at| at + "://".len());
    let (scheme, rest) = value.split_at(start);
    let redacted = match (end_of_user_info(scheme, rest), start_of_query(scheme, rest)) {
        // Either the password has a `?` or the query has an `@`, so no part is known to be the host.
        (Some(user_end), Some(query_start)) if query_start <= user_end => format!("{scheme}{HIDDEN}"),
        (Some(user_end), Some(query_start)) => format!("{scheme}{HIDDEN}{}{HIDDEN}", &rest[user_end..query_start]),
        (Some(user_end), None) => format!("{scheme}{HIDDEN}{}", &rest[user_end..]),
        (None, Some(query_start)) => format!("{scheme}{}{HIDDEN}", &rest[..query_start]),
        (None, None) => value.to_owned(),
    };
    without_secret_fields(redacted)
}

/// Returns the position of the `@` that ends the user info, if there is any. The `@` may come after a `/`, because a
/// password may contain an unescaped `/`, as an AWS secret key often does.
fn end_of_user_info(scheme: &str, rest: &str) -> Option<usize> {
    let at = rest.rfind('@')?;
    if scheme.is_empty() {
        return rest[..at].contains(':').then_some(at);
    }
    let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
    let name = scheme.trim_end_matches("://").rsplit(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or(scheme);
    let is_azure = AZURE_SCHEMES.iter().any(|azure| azure.eq_ignore_ascii_case(name));
    let has_user_info = match authority.rsplit_once('@') {
        Some((user, _)) => !is_azure || user.contains(':'),
        None => {
            authority.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err() && !port.ends_with(']'))
        }
    };
    has_user_info.then_some(at)
}

/// Returns the position after the `?` of a query, or after the `#` of a fragment with parameters. In text with no
/// scheme, a `?` counts only if an `=` follows, because it may be part of a glob.
fn start_of_query(scheme: &str, rest: &str) -> Option<usize> {
    rest.match_indices(['?', '#']).find_map(|(at, mark)| {
        let query = &rest[at + 1..];
        let is_in_url = mark == "?" && !scheme.is_empty();
        (query.contains('=') || is_in_url && !query.is_empty()).then_some(at + 1)
    })
}

fn without_secret_fields(mut value: String) -> String {
    let lowercase = value.to_ascii_lowercase();
    let starts = SECRET_FIELDS.iter().filter_map(|field| Some(lowercase.find(field)? + field.len()));
    if let Some(start) = starts.min().filter(|start| *start < value.len()) {
        value.replace_range(start.., HIDDEN);
    }
    value
}

#[cfg(test)]
mod tests {
    use proptest::proptest;

    use super::*;

    #[test]
    fn user_info_and_queries_are_hidden() {
        for (given, expected) in [
            ("bad 'https://me:hush@h:1/a' here", "bad 'https://***@h:1/a' here"),
            ("https://hush@h", "https://***@h"),
            ("\"s3://key:hu/sh@logs/a\": no", "\"s3://***@logs/a\": no"),
            ("https://me:hu@sh@h?sig=hush.", "https://***@h?***."),
            ("https://me:hu?sh@h", "https://***"),
            ("https://me:hush@h?a=b@c&d=hush", "https://***"),
            ("abfss://logs@a.dfs.example/p?sv=1&sig=hush", "abfss://logs@a.dfs.example/p?***"),
            ("abfss://logs:hush@a.dfs.example", "abfss://***@a.dfs.example"),
            ("https://h/#access_token=hush", "https://h/#***"),
            ("'me:hush@h:9092' and h/c?token=hush", "'***@h:9092' and h/c?***"),
            ("AccountName=a;AccountKey=hush;BlobEndpoint=http://h", "AccountName=a;AccountKey=***"),
            (r#"{"error":"\"http://h?a=hush\" is bad","n":1}"#, r#"{"error":"\"http://h?***\" is bad","n":1}"#),
        ] {
            assert_eq!(text(given), expected);
        }
        assert_eq!(value("https://me:h u\"s,h@h"), "https://***@h");
    }

    #[test]
    fn text_with_no_secret_is_unchanged() {
        for given in [
            "store=abfss://logs@a.dfs.core.windows.net/p: timed out",
            "hdfs://nn:8020/user/me@EXAMPLE.COM and s3://logs/a@b and http://[::1]/a@b",
            "did you mean `orders-?`? Log in as coldlog@EXAMPLE.COM, with user=reader",
            "like sv=...&sig=...",
        ] {
            assert_eq!(text(given), given);
        }
    }

    proptest! {
        #[test]
        fn a_json_line_stays_valid(message in r#"(://|sig=|[a가:/@?#="'\\ \n\]])*"#) {
            let line = serde_json::json!({"message": message, "next": [1]}).to_string();
            let parsed: serde_json::Value = serde_json::from_str(&text(&line)).unwrap();
            assert_eq!(parsed["next"][0], 1);
        }
    }
}
