//! The driver's management library, as far as it tells how the devices are linked.
#![allow(non_snake_case)]

pub mod links;
