//! A call makes no heap allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use nccl::ReduceOp;
use nccl_harness::fixture::{Fixture, with_fixture, without_tracking};
use nccl_harness::{Result, Suite};

thread_local!(static COUNT: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        COUNT.set(COUNT.get() + usize::from(!nccl_emulator::inside_call()));
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn allocations_in(work: impl FnOnce() -> nccl::Result<()>) -> nccl::Result<usize> {
    let before = COUNT.get();
    work()?;
    Ok(COUNT.get() - before)
}

pub fn register(suite: &mut Suite) {
    suite
        .case(
            "allocations::a_call_makes_none",
            with_fixture(a_call_makes_none),
        )
        .on("p1,t2");
    suite
        .case(
            "allocations::our_kernel_makes_none",
            with_fixture(a_call_makes_none),
        )
        .env("NCCL_RS_FORCE_PATH", "one-shot")
        .needs_peer_kernels()
        .on("t2");
}

fn a_call_makes_none(fixture: &Fixture) -> Result {
    let comm = &*fixture.comm;
    let (mut x, mut y) = (
        comm.stream().alloc_zeros::<f32>(4)?,
        comm.stream().alloc_zeros(4)?,
    );
    let untracked = without_tracking(comm)?;
    let alloc = || untracked.stream().alloc_zeros::<f32>(4);
    let mut few = [alloc()?, alloc()?];
    // Ranks that share a GPU can deadlock if one connects while a kernel waits for the other.
    fixture.together(comm, || comm.all_reduce_in_place(&mut x, ReduceOp::Sum))?;
    fixture.together(comm, || comm.broadcast(&mut y, 0))?;
    // More calls than the history holds, in bursts too short to fill the driver's queue.
    let mut counts = [0; 40];
    for (burst, count) in counts.iter_mut().enumerate() {
        *count = fixture.together(comm, || {
            allocations_in(|| {
                (0..=burst).try_for_each(|_| {
                    comm.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
                    comm.all_reduce(&x, &mut y, ReduceOp::Max)?;
                    untracked.all_reduce_fused(&mut few, ReduceOp::Sum)?;
                    comm.broadcast(&mut y, 0)
                })
            })
        })?;
    }
    // cudarc looks up each driver function when it is first used.
    assert_eq!(counts[1..], [0; 39]);
    let allocate = || nccl::group(|group| group.add(comm, nccl::Barrier::new()));
    assert!(
        fixture.together(comm, || allocations_in(allocate))? > 0,
        "the counter misses allocations"
    );
    Ok(())
}
