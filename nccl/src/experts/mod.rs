//! Mixtures of experts: sending tokens to the ranks that have their experts, and adding up the results.
#![allow(unsafe_code)]

mod combine;
mod dispatch;
mod feature;
mod grouping;
mod kernels;
mod layer;
mod object;
mod received;
mod shape;

pub(crate) use feature::BadIds;
pub use object::{Experts, ExpertsMut};
pub use received::{Grouped, Received};
pub use shape::ExpertShape;
