//! Checking mode: one rank makes another call than the rest.

use nccl::{Comm, Error, ReduceOp};
use nccl_harness::Result;
use nccl_harness::fixture::assert_says;

use crate::member::Member;

pub fn ranks_that_differ_launch_nothing(member: &mut Member) -> Result {
    let mut floats = member.stream.clone_htod(&[1.0_f32; 8])?;
    let mut numbers = member.stream.clone_htod(&[member.rank() as u32 + 1; 8])?;
    let comm = member.join_with(Comm::builder().check(true))?;
    let (is_odd, last) = (member.is_last(), member.size() - 1);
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
            &format!("(world rank {}), host ", member.rank()),
        ];
        assert!(error.communicator_survived());
        assert_says(error, &lines);
    }
    comm.synchronize()?;
    assert_eq!(
        member.stream.clone_dtoh(&numbers)?,
        [member.rank() as u32 + 1; 8]
    );
    assert_eq!(member.stream.clone_dtoh(&floats)?, [1.0; 8]);

    // The communicator is as good as before.
    member.step(&comm)?;
    member.barrier();
    let count = 1 + usize::from(is_odd);
    member.fails(|_| comm.all_reduce_in_place(&mut numbers.slice_mut(..count), ReduceOp::Sum));
    member.close(comm)
}
