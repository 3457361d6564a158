//! Checking mode: one rank makes another call than the rest.

use nccl::{Comm, Error, ReduceOp};
use nccl_harness::Result;

use crate::seat::{Seat, assert_says};

pub fn ranks_that_differ_launch_nothing(seat: &mut Seat) -> Result {
    let mut floats = seat.stream.clone_htod(&[1.0_f32; 8])?;
    let mut numbers = seat.stream.clone_htod(&[seat.rank as u32 + 1; 8])?;
    let comm = seat.join_with(Comm::builder().check(true))?;
    let (is_odd, last) = (seat.is_last(), seat.size - 1);
    let usual = "all_reduce(8 x u32, sum)";
    for (common, odd) in [
        (usual, "all_reduce(4 x u32, sum)"),
        (usual, "all_reduce(8 x f32, sum)"),
        (usual, "all_reduce(8 x u32, max)"),
        (usual, "broadcast(8 x u32, root 0)"),
        ("broadcast(8 x u32, root 0)", "broadcast(8 x u32, root 1)"),
    ] {
        let result = match if is_odd { odd } else { common } {
            "all_reduce(8 x u32, sum)" => comm.all_reduce_in_place(&mut numbers, ReduceOp::Sum),
            "all_reduce(8 x u32, max)" => comm.all_reduce_in_place(&mut numbers, ReduceOp::Max),
            "all_reduce(8 x f32, sum)" => comm.all_reduce_in_place(&mut floats, ReduceOp::Sum),
            "all_reduce(4 x u32, sum)" => {
                comm.all_reduce_in_place(&mut numbers.slice_mut(..4), ReduceOp::Sum)
            }
            "broadcast(8 x u32, root 0)" => comm.broadcast(&mut numbers, 0),
            _ => comm.broadcast(&mut numbers, 1),
        };
        let Err(error @ Error::Mismatch { .. }) = result else {
            panic!("{odd} against {common} gave {result:?}");
        };
        let lines = [
            &format!("{}: {common} at {}:", last - 1, file!())[..],
            &format!("rank {last}: {odd} at {}:", file!()),
        ];
        assert_says(error, &lines);
    }
    comm.synchronize()?;
    assert_eq!(seat.stream.clone_dtoh(&numbers)?, [seat.rank as u32 + 1; 8]);
    assert_eq!(seat.stream.clone_dtoh(&floats)?, [1.0; 8]);

    // The communicator is as good as before.
    seat.step(&comm)?;
    seat.barrier();
    let count = 1 + usize::from(is_odd);
    seat.fails(|_| comm.all_reduce_in_place(&mut numbers.slice_mut(..count), ReduceOp::Sum));
    seat.close(comm)
}
