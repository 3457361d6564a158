//! Changing who is in a communicator, and pausing it.

mod deadline;
mod grow;
mod regroup;
mod revoke;
mod shrink;
mod suspend;

pub use suspend::MemoryStats;

use crate::Result;
use crate::values::error::Origin;

/// A sorted copy of `ranks`, which must name ranks below `size`, at least one and none twice.
fn ascending(
    origin: Origin,
    argument: &'static str,
    ranks: &[usize],
    size: usize,
) -> Result<Vec<usize>> {
    let mut ranks = ranks.to_vec();
    ranks.sort_unstable();
    let highest = ranks
        .last()
        .ok_or_else(|| origin.invalid(format!("`{argument}` is empty")))?;
    origin.rank_below(argument, *highest, size)?;
    match ranks.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(origin.invalid(format!("`{argument}` holds rank {} twice", pair[0]))),
        None => Ok(ranks),
    }
}
