//! Finding out what went wrong or slowly: checking mode, the profile, and histories on request.

pub(crate) mod checking;
pub(crate) mod disk;
pub(crate) mod profile;
