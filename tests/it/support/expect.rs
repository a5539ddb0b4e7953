//! Assertions whose failure messages stay readable for large data.

use tonic::{Code, Status};

/// Asserts that a call failed with `code`, and that its message contains each of `words`, ignoring case.
#[track_caller]
pub fn assert_fails<T>(result: Result<T, Status>, code: Code, words: &[&str]) -> Status {
    let Err(status) = result else { panic!("expected {code:?} naming {words:?}, but the call succeeded") };
    assert_eq!(status.code(), code, "{}", status.message());
    assert_mentions(status.message(), words);
    status
}

/// Asserts that `text` contains each of `words`, ignoring case.
#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.to_lowercase().contains(&word.to_lowercase()), "{word:?} is not in: {text}");
    }
}

/// Asserts that two byte strings are equal. A failure prints only their lengths and the first position that differs.
#[track_caller]
pub fn assert_same_bytes(actual: &[u8], expected: &[u8]) {
    if actual != expected {
        let agreed = actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
        panic!("got {} bytes and expected {}; they differ from byte {agreed}", actual.len(), expected.len());
    }
}

/// Returns true if a failed copy has the trailer `coldlog-indexed: no`, which lets the broker delete the attempt.
pub fn has_not_indexed_trailer(status: &Status) -> bool {
    status.metadata().get("coldlog-indexed").is_some_and(|value| value == "no")
}
