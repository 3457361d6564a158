//! Collectives on host values, and what is built on them: agreeing and connecting.

pub(crate) mod agree;
pub(crate) mod connect;
pub(crate) mod exchange;
mod trial;
