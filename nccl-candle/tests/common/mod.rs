//! What the test programs share.

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

#[track_caller]
pub fn assert_fails<T>(outcome: std::result::Result<T, impl std::fmt::Display>, text: &str) {
    let error = outcome.err().expect("it should fail").to_string();
    assert!(error.contains(text), "{text:?} is not in {error}");
}
