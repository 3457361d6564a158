//! Times collectives by size.

fn main() {}
