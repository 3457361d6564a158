//! Calls that fail, block or lose their communicator, while their buffers are on another stream.

use std::time::Duration;

use cudarc::driver::CudaContext;
use nccl::{AllToAll, Comm, MemoryKind, ReduceOp, UniqueId, Watchdog};
use nccl_emulator::{FALLIBLE_DRIVER_FUNCTIONS, fail_once};
use nccl_harness::{Result, Suite};

use crate::support::{PAST_AN_ABORT, add, drop_in_a_panic, hold};

const LEN: usize = 1024;
const OUT_OF_MEMORY: u32 = 2;
const HELD: Duration = Duration::from_millis(500);

pub fn register(suite: &mut Suite) {
    for (suffix, watchdog) in [("", Watchdog::Exit), ("_unwatched", Watchdog::Off)] {
        for (name, drops_stream) in [("", false), ("_and_loses_its_stream", true)] {
            let name = format!("interrupted::a_group_runs_out_of_memory{name}{suffix}");
            add(suite, name, move || out_of_memory(watchdog, drops_stream));
        }
        let name = format!("interrupted::a_panic_drops_the_only_extra_stream{suffix}");
        add(suite, name, move || panic_with_work_ahead(watchdog));
    }
    add(
        suite,
        "interrupted::one_of_a_buckets_two_writers_blocks",
        two_writers,
    );
    add(suite, "interrupted::an_error_tells_who_survived", survival);
}

/// An all-to-all in place first copies its buffer, so the first copy is queued when the second fails.
fn out_of_memory(watchdog: Watchdog, drops_stream: bool) -> Result {
    let stream = CudaContext::new(0)?.default_stream();
    let comm = Comm::builder()
        .watchdog(watchdog)
        .init(stream.clone(), &UniqueId::new()?, 0, 1)?;
    let side = stream.context().new_stream()?;
    let mut buffers = [stream.alloc_zeros::<f32>(LEN)?, stream.alloc_zeros(LEN)?];
    let held = hold(&side, HELD)?;

    let (on_side, failure) = (
        comm.on(&side),
        fail_once("cuMemAllocAsync", OUT_OF_MEMORY, 1),
    );
    let outcome = nccl::group(|group| {
        buffers
            .iter_mut()
            .try_for_each(|buffer| group.add(&on_side, AllToAll::in_place(buffer)))
    });
    assert!(failure.has_happened() && outcome.is_err());

    drop(on_side);
    let _kept = (!drops_stream).then_some(side);
    drop((buffers, held));
    Ok(stream.context().synchronize()?)
}

/// cudarc orders a free after other streams' work only while the context has an extra stream.
fn panic_with_work_ahead(watchdog: Watchdog) -> Result {
    let context = CudaContext::new(0)?;
    let comm =
        Comm::builder()
            .watchdog(watchdog)
            .init(context.new_stream()?, &UniqueId::new()?, 0, 1)?;
    let mut buffer = context.default_stream().alloc_zeros::<f32>(LEN)?;
    let held = hold(comm.stream(), PAST_AN_ABORT)?;
    comm.all_reduce_in_place(&mut buffer, ReduceOp::Sum)?;
    drop_in_a_panic(comm);
    context.bind_to_thread()?;
    drop((buffer, held));
    context.synchronize()?;
    // The abort ends in the background.
    std::thread::sleep(Duration::from_millis(100));
    Ok(())
}

/// All views of a bucket share one event for their writes.
fn two_writers() -> Result {
    let (context, peer_context) = (CudaContext::new(0)?, CudaContext::new(1)?);
    let streams = [context.new_stream()?, peer_context.new_stream()?];
    let pair = Comm::builder().init_many(&streams, &UniqueId::new()?, 0, 2)?;
    let alone = Comm::new(context.new_stream()?, &UniqueId::new()?, 0, 1)?;
    let on_default = alone.on(&context.default_stream());
    let mut bucket = on_default.alloc_bucket::<f32>(&[LEN, LEN], MemoryKind::Plain)?;
    let mut peer_buffer = streams[1].alloc_zeros::<f32>(LEN)?;
    let held = hold(alone.stream(), HELD)?;

    let mut tensors = bucket.tensors_mut();
    let (mut first, mut second) = (tensors.remove(0), tensors.remove(0));
    std::thread::scope(|scope| {
        // A first call connects, so this one blocks until its peer calls too.
        let blocked = scope.spawn(|| pair[0].all_reduce_in_place(&mut first, ReduceOp::Sum));
        std::thread::sleep(Duration::from_millis(100));
        alone.all_reduce_in_place(&mut second, ReduceOp::Sum)?;
        pair[1].all_reduce_in_place(&mut peer_buffer, ReduceOp::Sum)?;
        blocked.join().expect("it does not panic")
    })?;
    drop((bucket, held));
    Ok(pair
        .iter()
        .chain([&alone])
        .try_for_each(Comm::synchronize)?)
}

/// Fails each call of the driver's and of NCCL's in turn, and asks the error and the communicator.
fn survival() -> Result {
    let nccl = [
        "ncclAllReduce",
        "ncclGroupEnd",
        "ncclMemAlloc",
        "ncclCommRegister",
    ];
    let mut answers = std::collections::BTreeSet::new();
    for function in FALLIBLE_DRIVER_FUNCTIONS.iter().chain(&nccl) {
        for spared in 0..12 {
            let comm = Comm::new(CudaContext::new(0)?.new_stream()?, &UniqueId::new()?, 0, 1)?;
            let mut buffer = comm.alloc::<f32>(LEN, MemoryKind::Plain)?;
            let failure = fail_once(function, OUT_OF_MEMORY, spared);
            let outcome = (comm.all_reduce_in_place(&mut buffer, ReduceOp::Sum))
                .and_then(|()| comm.all_to_all_in_place(&mut buffer))
                .and_then(|()| comm.alloc::<u8>(1, MemoryKind::Registered).map(drop))
                .and_then(|()| comm.synchronize());
            let has_happened = failure.has_happened();
            drop(failure);
            if let Err(error) = outcome {
                let status = comm.status();
                assert_eq!(error.communicator_survived(), status.is_ok(), "{error}");
                assert!(
                    status
                        .err()
                        .is_none_or(|dead| !dead.communicator_survived())
                );
                answers.insert((function.starts_with("nccl"), error.communicator_survived()));
            }
            if !has_happened {
                break;
            }
        }
    }
    assert_eq!(answers.len(), 4, "only {answers:?}");
    Ok(())
}
