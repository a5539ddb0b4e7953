//! Verifies AWS Signature Version 4 as AWS services other than S3 do. It shares no code with the signer under test.

use aws_lc_rs::{digest, hmac};
use http::request::Parts;
use serde_json::{Value, json};

use super::{fixture::hex, imitated_catalogs::AWS_REGION, mock_server::header};

/// Returns AWS's error response if the request is not correctly signed.
pub fn check_signature(request: &Parts, body: &[u8], service: &str, secret: &str) -> Option<(u16, Value)> {
    let Some(authorization) = header(request, "authorization") else {
        return Some((403, json!({ "message": "Missing Authentication Token" })));
    };
    let field = |name: &str| authorization.split([' ', ',']).find_map(|field| field.strip_prefix(name)).unwrap();
    let signed: Vec<&str> = field("SignedHeaders=").split(';').collect();
    let mut must_be_signed =
        request.headers.keys().filter(|name| *name == "host" || name.as_str().starts_with("x-amz-"));
    assert!(must_be_signed.all(|name| signed.contains(&name.as_str())), "{signed:?}");
    let canonical = canonical_request(request, &signed, body);
    let time = header(request, "x-amz-date").unwrap();
    let scope = format!("{}/{AWS_REGION}/{service}/aws4_request", &time[..8]);
    let is_valid =
        field("Credential=").ends_with(&scope) && field("Signature=") == signature(&canonical, time, &scope, secret);
    let message = format!(
        "The request signature we calculated does not match the signature you provided.\n\n\
         The Canonical String for this request should have been\n'{canonical}'"
    );
    (!is_valid).then(|| (403, json!({ "message": message })))
}

fn canonical_request(request: &Parts, signed: &[&str], body: &[u8]) -> String {
    let escape = |text: &str, kept: &[u8]| -> String {
        let is_kept = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) || kept.contains(&byte);
        text.bytes().map(|byte| if is_kept(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
    };
    let pairs = url::form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
    let mut query: Vec<String> =
        pairs.map(|(name, value)| format!("{}={}", escape(&name, b""), escape(&value, b""))).collect();
    query.sort();
    let headers: Vec<String> =
        signed.iter().map(|name| format!("{name}:{}\n", header(request, name).unwrap().trim())).collect();
    // The path is escaped a second time.
    let path = escape(request.uri.path(), b"/");
    [request.method.to_string(), path, query.join("&"), headers.concat(), signed.join(";"), sha256(body)].join("\n")
}

fn signature(canonical_request: &str, time: &str, scope: &str, secret: &str) -> String {
    let text = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", sha256(canonical_request.as_bytes()));
    let sign = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    hex(scope.split('/').chain([text.as_str()]).fold(format!("AWS4{secret}").into_bytes(), sign))
}

fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes))
}

#[test]
fn the_verifier_agrees_with_the_example_in_awss_test_suite() {
    let time = "20150830T123600Z";
    let request = http::Request::get("/").header("host", "example.amazonaws.com").header("x-amz-date", time);
    let canonical = canonical_request(&request.body(()).unwrap().into_parts().0, &["host", "x-amz-date"], b"");
    let scope = "20150830/us-east-1/service/aws4_request";
    assert_eq!(
        signature(&canonical, time, scope, "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY"),
        "5fa00fa31553b73ebf1942676e86291e8372ff2a2260956d9b8aae1d763fbf31"
    );
}
