//! Signatures on messages.

use hmac_sha256::HMAC;

pub(crate) const SIGNATURE_BYTES: usize = 32;

/// Known to the ranks of one job: it follows from the job's name and secret.
#[derive(Clone)]
pub(crate) struct Key([u8; 32]);

impl Key {
    pub fn new(topic: u128, secret: &[u8]) -> Self {
        Self(HMAC::mac(topic.to_le_bytes(), secret))
    }

    /// Another key, from which this one cannot be found.
    pub fn derive(&self, purpose: &[u8]) -> Self {
        Self(HMAC::mac(purpose, self.0))
    }

    /// A name that all who have the key give it, and that does not reveal it.
    pub fn name(&self) -> u128 {
        u128::from_le_bytes(*self.derive(&[]).0.first_chunk().expect("a key is longer"))
    }

    pub fn sign(&self, challenge: u128, mut message: Vec<u8>) -> Vec<u8> {
        message.extend(self.mac(challenge, &message).finalize());
        message
    }

    pub fn verify<'a>(&self, challenge: u128, signed: &'a [u8]) -> Option<&'a [u8]> {
        let (message, signature) = signed.split_last_chunk()?;
        self.mac(challenge, message)
            .finalize_verify(signature)
            .then_some(message)
    }

    fn mac(&self, challenge: u128, message: &[u8]) -> HMAC {
        let mut mac = HMAC::new(self.0);
        mac.update(challenge.to_le_bytes());
        mac.update(message);
        mac
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::net::tests::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_signature_covers_key_challenge_and_every_bit(key: [u8; 32], challenge: u128, message: Vec<u8>, bit: prop::sample::Index) {
            let mut signed = Key(key).sign(challenge, message.clone());
            prop_assert_eq!(Key(key).verify(challenge, &signed), Some(&message[..]));
            prop_assert_eq!(Key(key).verify(challenge ^ 1, &signed), None);
            prop_assert_eq!(Key(key.map(|byte| !byte)).verify(challenge, &signed), None);
            let bit = bit.index(signed.len() * 8);
            signed[bit / 8] ^= 1 << (bit % 8);
            prop_assert_eq!(Key(key).verify(challenge, &signed), None);
        }
    }
}
