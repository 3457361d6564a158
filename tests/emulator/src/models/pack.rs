//! `pack.cu`.

use crate::cuda::heap::Span;
use crate::cuda::kernel::{Kernel, Launch};
use crate::cuda::marks;
use crate::cuda::races::Mode;
use crate::cuda::work::Uses;

pub const PACK: Kernel = Kernel {
    name: "nccl_rs_pack",
    parameter_sizes: &[PACK_ROWS * 12, 8, 4],
    uses: pack_uses,
    run: pack,
};

const PACK_ROWS: usize = 320;

fn pack(launch: &Launch) {
    for (to, from) in pack_copies(launch) {
        marks::track(|| to.write(&from.read()));
    }
}

fn pack_uses(launch: &Launch) -> Uses {
    let copies = pack_copies(launch).into_iter();
    copies
        .flat_map(|(to, from)| [(from, Mode::Read), (to, Mode::Write)])
        .collect()
}

/// Each row's target and source.
fn pack_copies(launch: &Launch) -> Vec<(Span, Span)> {
    let (addresses, ends) = launch.parameters[0].split_at(PACK_ROWS * 8);
    let rows = addresses.as_chunks().0.iter().zip(ends.as_chunks().0);
    let (packed, unpacks) = (
        u64::from_ne_bytes(launch.parameter(1)),
        launch.parameter(2) != [0; 4],
    );
    let reach = launch.grid[0] * launch.block[0] * 64;
    let (mut start, mut copies) = (0, Vec::new());
    for (&address, &end) in rows.take(launch.grid[1] as usize) {
        let end = u32::from_ne_bytes(end);
        let len = (end - start).min(reach) as usize;
        let own = launch.memory(u64::from_ne_bytes(address), len);
        let packed = launch.memory(packed + u64::from(start), len);
        copies.push(if unpacks {
            (own, packed)
        } else {
            (packed, own)
        });
        start = end.next_multiple_of(16);
    }
    copies
}
