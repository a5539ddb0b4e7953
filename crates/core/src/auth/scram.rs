//! SCRAM authentication (RFC 5802), as Kafka's clients implement it.
//!
//! A strict SCRAM library would reject some of those clients, because librdkafka before 2.6.1 sends its own nonce
//! twice.

use std::{num::NonZeroU32, sync::LazyLock};

use aws_lc_rs::{constant_time::verify_slices_are_equal, digest, hmac, pbkdf2};
use base64::{Engine, prelude::BASE64_STANDARD};
use coldlog_common::error::{Error, Kind, Result, bail};

use super::Token;

/// The number of PBKDF2 iterations, which is the lowest that clients accept. Tokens are random, so more iterations
/// would add no security.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();

/// The hash function of a SCRAM mechanism.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScramHash {
    /// The mechanism `SCRAM-SHA-256`.
    Sha256,
    /// The mechanism `SCRAM-SHA-512`.
    Sha512,
}

/// The server's side of an exchange, after the client's first message. It does not reveal whether the user exists.
pub struct ServerExchange {
    /// The user name that the client sent.
    pub user: String,
    /// The server's first message, to send to the client.
    pub message: String,
    hash: ScramHash,
    gs2_header: String,
    client_first_bare: String,
    nonce: String,
    salt: Vec<u8>,
}

impl ServerExchange {
    /// Parses the client's first message, and prepares the reply.
    #[expect(clippy::disallowed_methods, reason = "a nonce must be unpredictable, and logins are not simulated")]
    pub fn new(hash: ScramHash, client_first: &[u8]) -> Result<Self> {
        static SALT: LazyLock<[u8; 16]> = LazyLock::new(rand::random);
        Self::with_nonce_and_salt(hash, client_first, &format!("{:032x}", rand::random::<u128>()), &*SALT)
    }

    fn with_nonce_and_salt(hash: ScramHash, client_first: &[u8], server_nonce: &str, salt: &[u8]) -> Result<Self> {
        let parts: Vec<&str> = text(client_first)?.splitn(3, ',').collect();
        let [binding @ ("n" | "y"), authorization_id, client_first_bare] = parts[..] else { return Err(malformed()) };
        let user = attribute(client_first_bare, "n=")?;
        let nonce = format!("{}{server_nonce}", attribute(client_first_bare, "r=")?);
        if !authorization_id.is_empty() && authorization_id.strip_prefix("a=") != Some(user) {
            bail!(Denied, "the SCRAM authorization identity must be the same as the user name");
        }
        Ok(Self {
            user: user.into(),
            message: format!("r={nonce},s={},i={ITERATIONS}", BASE64_STANDARD.encode(salt)),
            hash,
            gs2_header: format!("{binding},{authorization_id},"),
            client_first_bare: client_first_bare.into(),
            nonce,
            salt: salt.into(),
        })
    }

    /// Returns the server's final message if the client has proved that it knows the token, and `None` if the proof is
    /// wrong. The key derivation takes milliseconds.
    pub fn verify(&self, client_final: &[u8], token: &Token) -> Result<Option<String>> {
        let (signed, proof) = text(client_final)?.rsplit_once(",p=").ok_or_else(malformed)?;
        let proof = BASE64_STANDARD.decode(proof).map_err(|_| malformed())?;
        if attribute(signed, "c=")? != BASE64_STANDARD.encode(&self.gs2_header)
            || !attribute(signed, "r=")?.ends_with(&self.nonce)
        {
            return Err(malformed());
        }
        let exchange = format!("{},{},{signed}", self.client_first_bare, self.message);
        let expected = self.hash.prove(&token.secret, &self.salt, ITERATIONS, &exchange);
        Ok(verify_slices_are_equal(&expected.client_proof, &proof).is_ok().then_some(expected.server_final))
    }
}

/// The values with which each side proves that it knows the password.
struct Proofs {
    client_proof: Vec<u8>,
    server_final: String,
}

impl ScramHash {
    /// Computes both proofs for the messages in `exchange`.
    fn prove(self, secret: &[u8], salt: &[u8], iterations: NonZeroU32, exchange: &str) -> Proofs {
        let (derivation, mac) = match self {
            Self::Sha256 => (pbkdf2::PBKDF2_HMAC_SHA256, hmac::HMAC_SHA256),
            Self::Sha512 => (pbkdf2::PBKDF2_HMAC_SHA512, hmac::HMAC_SHA512),
        };
        let sign = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(mac, key), text.as_bytes()).as_ref().to_vec();
        let mut salted = vec![0; mac.digest_algorithm().output_len()];
        pbkdf2::derive(derivation, iterations, salt, secret, &mut salted);
        let client_key = sign(&salted, "Client Key");
        let signature = sign(digest::digest(mac.digest_algorithm(), &client_key).as_ref(), exchange);
        Proofs {
            client_proof: client_key.iter().zip(signature).map(|(key, signed)| key ^ signed).collect(),
            server_final: format!("v={}", BASE64_STANDARD.encode(sign(&sign(&salted, "Server Key"), exchange))),
        }
    }
}

/// The client's side of an exchange.
pub struct ClientExchange {
    hash: ScramHash,
    client_first_bare: String,
    nonce: String,
}

impl ClientExchange {
    /// Starts an exchange with a random nonce.
    #[expect(clippy::disallowed_methods, reason = "a nonce must be unpredictable, and logins are not simulated")]
    pub fn new(hash: ScramHash, user: &str) -> Self {
        let user = user.replace('=', "=3D").replace(',', "=2C");
        let nonce = format!("{:032x}", rand::random::<u128>());
        Self { hash, client_first_bare: format!("n={user},r={nonce}"), nonce }
    }

    /// Returns the client's first message.
    pub fn message(&self) -> String {
        format!("n,,{}", self.client_first_bare)
    }

    /// Answers the server's first message. Returns the client's final message, and the reply that a server sends if it
    /// knows the password. The key derivation takes milliseconds.
    pub fn answer(&self, challenge: &[u8], password: &str) -> Result<(String, String)> {
        const MAX_ITERATIONS: u32 = 1 << 20;
        let challenge = text(challenge)?;
        let salt = BASE64_STANDARD.decode(attribute(challenge, "s=")?).map_err(|_| malformed())?;
        let nonce = attribute(challenge, "r=")?;
        let iterations = attribute(challenge, "i=")?.parse::<NonZeroU32>().ok();
        let iterations = iterations.filter(|count| *count >= ITERATIONS && count.get() <= MAX_ITERATIONS);
        let iterations = iterations.filter(|_| nonce.starts_with(&self.nonce)).ok_or_else(malformed)?;
        let signed = format!("c=biws,r={nonce}");
        let Proofs { client_proof, server_final } = self.hash.prove(
            password.as_bytes(),
            &salt,
            iterations,
            &format!("{},{challenge},{signed}", self.client_first_bare),
        );
        Ok((format!("{signed},p={}", BASE64_STANDARD.encode(client_proof)), server_final))
    }
}

fn text(message: &[u8]) -> Result<&str> {
    str::from_utf8(message).map_err(|_| malformed())
}

fn attribute<'a>(message: &'a str, prefix: &str) -> Result<&'a str> {
    message.split(',').find_map(|part| part.strip_prefix(prefix)).ok_or_else(malformed)
}

fn malformed() -> Error {
    Error::new(Kind::Denied, "the SCRAM message is malformed")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are the example of RFC 7677.
    #[test]
    fn a_proof_is_valid_only_for_its_password_and_nonce() {
        let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        let first = b"n,,n=user,r=rOprNGfwEbeRWgbNEkqO";
        let nonce = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
        let last = format!("c=biws,r=rOprNGfwEbeRWgbNEkqO{nonce},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        let verify = |nonce, password: &[u8]| {
            ServerExchange::with_nonce_and_salt(ScramHash::Sha256, first, nonce, &salt)
                .unwrap()
                .verify(last.as_bytes(), &Token::new(password))
        };
        assert_eq!(verify(nonce, b"pencil").unwrap().unwrap(), "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(verify(nonce, b"pen").unwrap(), None);
        verify("another", b"pencil").unwrap_err();
    }

    #[test]
    fn a_malformed_first_message_is_refused() {
        for first in ["", "n,,", "n,,n=a", "p=tls-unique,,n=a,r=b", "n,a=b,n=a,r=c"] {
            assert!(ServerExchange::new(ScramHash::Sha512, first.as_bytes()).is_err(), "{first}");
        }
    }
}
