//! SCRAM (RFC 5802) as Kafka's clients speak it, which a strict library would refuse: librdkafka
//! before 2.6.1 sends its own nonce twice.

use std::{num::NonZeroU32, sync::LazyLock};

use aws_lc_rs::{constant_time::verify_slices_are_equal, digest, hmac, pbkdf2};
use base64::{Engine, prelude::BASE64_STANDARD};
use coldlog_common::error::{Error, Kind, Result, bail};

use super::Token;

/// The least that clients accept. Tokens are random, so more would add nothing.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hash {
    Sha256,
    Sha512,
}

/// After the client's first message. It looks the same whether or not the user exists.
pub struct Challenge {
    pub user: String,
    pub message: String,
    hash: Hash,
    header: String,
    client_first: String,
    nonce: String,
    salt: Vec<u8>,
}

impl Challenge {
    pub fn new(hash: Hash, client_first: &[u8]) -> Result<Self> {
        static SALT: LazyLock<[u8; 16]> = LazyLock::new(rand::random);
        Self::with(hash, client_first, &format!("{:032x}", rand::random::<u128>()), &*SALT)
    }

    fn with(hash: Hash, client_first: &[u8], own_nonce: &str, salt: &[u8]) -> Result<Self> {
        let parts: Vec<&str> = text(client_first)?.splitn(3, ',').collect();
        let [binding @ ("n" | "y"), acting_as, bare] = parts[..] else { return Err(malformed()) };
        let user = attribute(bare, "n=")?;
        let nonce = format!("{}{own_nonce}", attribute(bare, "r=")?);
        if !acting_as.is_empty() && acting_as.strip_prefix("a=") != Some(user) {
            bail!(Denied, "a client cannot act as another");
        }
        Ok(Self {
            user: user.into(),
            message: format!("r={nonce},s={},i={ITERATIONS}", BASE64_STANDARD.encode(salt)),
            hash,
            header: format!("{binding},{acting_as},"),
            client_first: bare.into(),
            nonce,
            salt: salt.into(),
        })
    }

    /// Gives the server's last message, if the client has proved that it knows the token. Takes milliseconds.
    pub fn verify(&self, client_final: &[u8], token: &Token) -> Result<Option<String>> {
        let (signed, proof) = text(client_final)?.rsplit_once(",p=").ok_or_else(malformed)?;
        let proof = BASE64_STANDARD.decode(proof).map_err(|_| malformed())?;
        if attribute(signed, "c=")? != BASE64_STANDARD.encode(&self.header)
            || !attribute(signed, "r=")?.ends_with(&self.nonce)
        {
            return Err(malformed());
        }
        let exchange = format!("{},{},{signed}", self.client_first, self.message);
        let (expected, last) = self.hash.prove(&token.secret, &self.salt, ITERATIONS, &exchange);
        Ok(verify_slices_are_equal(&expected, &proof).is_ok().then_some(last))
    }
}

impl Hash {
    /// The client's proof, and the server's last message.
    fn prove(self, secret: &[u8], salt: &[u8], iterations: NonZeroU32, exchange: &str) -> (Vec<u8>, String) {
        let (derivation, mac) = match self {
            Self::Sha256 => (pbkdf2::PBKDF2_HMAC_SHA256, hmac::HMAC_SHA256),
            Self::Sha512 => (pbkdf2::PBKDF2_HMAC_SHA512, hmac::HMAC_SHA512),
        };
        let sign = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(mac, key), text.as_bytes()).as_ref().to_vec();
        let mut salted = vec![0; mac.digest_algorithm().output_len()];
        pbkdf2::derive(derivation, iterations, salt, secret, &mut salted);
        let client_key = sign(&salted, "Client Key");
        let signature = sign(digest::digest(mac.digest_algorithm(), &client_key).as_ref(), exchange);
        let proof = client_key.iter().zip(signature).map(|(key, signed)| key ^ signed).collect();
        (proof, format!("v={}", BASE64_STANDARD.encode(sign(&sign(&salted, "Server Key"), exchange))))
    }
}

/// The client's side.
pub struct Greeting {
    hash: Hash,
    bare: String,
    nonce: String,
}

impl Greeting {
    pub fn new(hash: Hash, user: &str) -> Self {
        let user = user.replace('=', "=3D").replace(',', "=2C");
        let nonce = format!("{:032x}", rand::random::<u128>());
        Self { hash, bare: format!("n={user},r={nonce}"), nonce }
    }

    pub fn message(&self) -> String {
        format!("n,,{}", self.bare)
    }

    /// The client's last message, and the reply that a server which knows the password gives. Takes milliseconds.
    pub fn answer(&self, challenge: &[u8], password: &str) -> Result<(String, String)> {
        const MOST_ITERATIONS: u32 = 1 << 20;
        let challenge = text(challenge)?;
        let salt = BASE64_STANDARD.decode(attribute(challenge, "s=")?).map_err(|_| malformed())?;
        let nonce = attribute(challenge, "r=")?;
        let iterations = attribute(challenge, "i=")?.parse::<NonZeroU32>().ok();
        let iterations = iterations.filter(|count| *count >= ITERATIONS && count.get() <= MOST_ITERATIONS);
        let iterations = iterations.filter(|_| nonce.starts_with(&self.nonce)).ok_or_else(malformed)?;
        let signed = format!("c=biws,r={nonce}");
        let (proof, last) =
            self.hash.prove(password.as_bytes(), &salt, iterations, &format!("{},{challenge},{signed}", self.bare));
        Ok((format!("{signed},p={}", BASE64_STANDARD.encode(proof)), last))
    }
}

fn text(message: &[u8]) -> Result<&str> {
    str::from_utf8(message).map_err(|_| malformed())
}

fn attribute<'a>(message: &'a str, prefix: &str) -> Result<&'a str> {
    message.split(',').find_map(|part| part.strip_prefix(prefix)).ok_or_else(malformed)
}

fn malformed() -> coldlog_common::error::Error {
    Error::new(Kind::Denied, "the SCRAM message is malformed")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are the example of RFC 7677.
    #[test]
    fn a_proof_holds_for_its_own_password_and_nonce_only() {
        let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        let first = b"n,,n=user,r=rOprNGfwEbeRWgbNEkqO";
        let nonce = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
        let last = format!("c=biws,r=rOprNGfwEbeRWgbNEkqO{nonce},p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        let verify = |nonce, password: &[u8]| {
            Challenge::with(Hash::Sha256, first, nonce, &salt).unwrap().verify(last.as_bytes(), &Token::new(password))
        };
        assert_eq!(verify(nonce, b"pencil").unwrap().unwrap(), "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(verify(nonce, b"pen").unwrap(), None);
        verify("another", b"pencil").unwrap_err();
    }

    #[test]
    fn a_malformed_first_message_is_refused() {
        for first in ["", "n,,", "n,,n=a", "p=tls-unique,,n=a,r=b", "n,a=b,n=a,r=c"] {
            assert!(Challenge::new(Hash::Sha512, first.as_bytes()).is_err(), "{first}");
        }
    }
}
