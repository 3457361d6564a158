//! Each conflict is reported though its first half has long finished, unless something orders it.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaStream, result, sys};
use nccl_emulator::fail_once;
use nccl_harness::{Rank, Result, Suite, why};

use crate::raw::{OK, Raw, nccl, stream_on};
use crate::results::capture;
use crate::violations::expect_report;

const BYTES: usize = 64;

/// Orders what the second stream does next after what the first has been given.
type Ordering = fn(&Arc<CudaStream>, &Arc<CudaStream>) -> Result;

const ORDERINGS: [Ordering; 8] = [
    |first, second| Ok(second.wait(&first.record_event(None)?)?),
    |first, second| {
        let between = stream_on(0)?;
        between.wait(&first.record_event(None)?)?;
        Ok(second.wait(&between.record_event(None)?)?)
    },
    |first, _| Ok(first.synchronize()?),
    |first, _| Ok(first.context().synchronize()?),
    |first, _| Ok(first.record_event(None)?.synchronize()?),
    |first, _| {
        let event = first.record_event(None)?;
        while !event.is_complete() {}
        Ok(())
    },
    |first, _| {
        while unsafe { sys::cuStreamQuery(first.cu_stream()) }
            .result()
            .is_err()
        {}
        Ok(())
    },
    |first, _| Ok(first.clone_dtoh(&first.alloc_zeros::<u8>(1)?).map(drop)?),
];

/// Lets the first stream finish without the host's knowledge. The event is recorded, but not used.
fn pause(first: &Arc<CudaStream>, second: &Arc<CudaStream>) -> Result {
    first.record_event(None)?;
    std::thread::sleep(Duration::from_millis(20));
    Ok(second.synchronize()?)
}

/// Two operations on the communicator's stream and another, with `order` between them.
type Conflict = fn(&Raw, Ordering) -> Result;

const CONFLICTS: [(&str, &str, Conflict); 9] = [
    ("two_writes", "data race", |raw, order| {
        let (memory, other) = (allocate()?, stream_on(0)?);
        fill(memory, BYTES, &raw.stream)?;
        order(&raw.stream, &other)?;
        fill(memory + BYTES as u64 - 1, 1, &other)
    }),
    ("a_read_after_a_write", "data race", |raw, order| {
        let (memory, target, other) = (allocate()?, allocate()?, stream_on(0)?);
        sum(raw, memory);
        order(&raw.stream, &other)?;
        copy(target, memory, &other)
    }),
    ("a_write_after_two_reads", "data race", |raw, order| {
        let ([memory, left, right], other) =
            ([allocate()?, allocate()?, allocate()?], stream_on(0)?);
        copy(left, memory, &raw.stream)?;
        copy(right, memory, &other)?;
        order(&raw.stream, &other)?;
        fill(memory, BYTES, &other)
    }),
    ("a_write_after_a_graph", "data race", |raw, order| {
        let (memory, other) = (allocate()?, stream_on(0)?);
        capture(&raw.stream, || sum(raw, memory))?.launch()?;
        order(&raw.stream, &other)?;
        fill(memory, BYTES, &other)
    }),
    ("a_graph_after_a_write", "data race", |raw, order| {
        let (memory, other) = (allocate()?, stream_on(0)?);
        let graph = capture(&raw.stream, || sum(raw, memory))?;
        fill(memory, BYTES, &other)?;
        order(&other, &raw.stream)?;
        Ok(graph.launch()?)
    }),
    (
        "a_free_on_another_stream",
        "use after free",
        |raw, order| free_on(raw, &stream_on(0)?, order),
    ),
    (
        "a_free_on_another_device",
        "use after free",
        |raw, order| free_on(raw, &stream_on(1)?.context().default_stream(), order),
    ),
    ("an_nccl_free", "by ncclMemFree after", |raw, order| {
        let (mut memory, other) = (null_mut(), stream_on(0)?);
        nccl!(ncclMemAlloc?(&mut memory, BYTES));
        sum(raw, memory as u64);
        order(&raw.stream, &other)?;
        other.synchronize()?;
        nccl!(ncclMemFree?(memory));
        Ok(())
    }),
    ("an_early_use", "use before allocation", |raw, order| {
        let other = stream_on(0)?;
        let memory = unsafe { result::malloc_async(raw.stream.cu_stream(), BYTES) }?;
        order(&raw.stream, &other)?;
        fill(memory, BYTES, &other)
    }),
];

pub fn register(suite: &mut Suite) {
    for (name, reason, conflict) in CONFLICTS {
        expect_report(suite, name, reason, move |raw| conflict(&raw, pause));
        let ordered = move |rank: &mut Rank| {
            let raw = Raw::new(rank)?;
            ORDERINGS
                .iter()
                .try_for_each(|&order| conflict(&raw, order))
        };
        suite
            .case(format!("allows_{name}_in_order"), ordered)
            .on("p1")
            .emulator_only(why::TESTS_THE_EMULATOR);
    }
    expect_report(
        suite,
        "a_use_behind_a_queued_free",
        "submitted after the free",
        |raw| {
            let (memory, _held) = (allocate()?, nccl_emulator::hold(raw.stream.cu_stream()));
            unsafe { result::free_async(memory, raw.stream.cu_stream()) }?;
            fill(memory, BYTES, &stream_on(0)?)
        },
    );
    expect_report(
        suite,
        "the_null_stream_beside_a_nonblocking_one",
        "data race",
        |raw| {
            let memory = allocate()?;
            fill(memory, BYTES, &raw.stream)?;
            fill(memory, BYTES, &raw.stream.context().default_stream())
        },
    );
    expect_report(suite, "two_per_thread_streams", "data race", |raw| {
        let (memory, stream) = (allocate()?, raw.stream.context().per_thread_stream());
        fill_from_a_new_thread(memory, &stream);
        fill(memory, BYTES, &stream)
    });
    let mut right = |name, case: fn(&mut Rank) -> Result| {
        _ = suite
            .case(name, case)
            .on("p1")
            .emulator_only(why::TESTS_THE_EMULATOR)
    };
    right("the_null_stream_orders_blocking_ones", null_stream_rules);
    right("a_communicator_orders_its_kernels", communicator_order);
    right("disjoint_accesses_need_no_order", disjoint_accesses);
    right("a_planned_failure_happens_once", planned_failure);
}

fn allocate() -> Result<u64> {
    stream_on(0)?;
    Ok(unsafe { result::malloc_sync(BYTES) }?)
}

fn fill(memory: u64, bytes: usize, stream: &Arc<CudaStream>) -> Result {
    stream.context().bind_to_thread()?;
    Ok(unsafe { result::memset_d8_async(memory, 0, bytes, stream.cu_stream()) }?)
}

fn fill_from_a_new_thread(memory: u64, stream: &Arc<CudaStream>) {
    let stream = stream.clone();
    let thread = std::thread::spawn(move || fill(memory, BYTES, &stream).unwrap());
    thread.join().unwrap();
}

fn copy(to: u64, from: u64, stream: &CudaStream) -> Result {
    Ok(unsafe { result::memcpy_dtod_async(to, from, BYTES, stream.cu_stream()) }?)
}

fn sum(raw: &Raw, memory: u64) {
    assert_eq!(raw.try_sum(memory as *mut c_void, BYTES / 4), OK);
}

fn free_on(raw: &Raw, other: &Arc<CudaStream>, order: Ordering) -> Result {
    let memory = allocate()?;
    sum(raw, memory);
    order(&raw.stream, other)?;
    other.context().bind_to_thread()?;
    Ok(unsafe { result::free_async(memory, other.cu_stream()) }?)
}

fn null_stream_rules(_: &mut Rank) -> Result {
    let (memory, context) = (allocate()?, stream_on(0)?.context().clone());
    let (null, per_thread) = (context.default_stream(), context.per_thread_stream());
    fill_from_a_new_thread(memory, &per_thread);
    fill(memory, BYTES, &null)?;
    fill_from_a_new_thread(memory, &per_thread);
    context.synchronize()?;
    fill(memory, BYTES, &stream_on(0)?)
}

fn communicator_order(rank: &mut Rank) -> Result {
    let (mut raw, memory) = (Raw::new(rank)?, allocate()?);
    sum(&raw, memory);
    raw.stream = stream_on(0)?;
    sum(&raw, memory);
    raw.abort();
    fill(memory, BYTES, &stream_on(0)?)
}

fn disjoint_accesses(_: &mut Rank) -> Result {
    let (memory, half) = (allocate()?, BYTES / 2);
    fill(memory, half, &stream_on(0)?)?;
    fill(memory + half as u64, half, &stream_on(0)?)
}

fn planned_failure(_: &mut Rank) -> Result {
    let stream = stream_on(0)?;
    let failure = fail_once("cuMemAllocAsync", 2, 1);
    let outcomes = [(); 3].map(|()| stream.alloc_zeros::<u8>(1).is_ok());
    assert!(outcomes == [true, false, true] && failure.has_happened());
    Ok(())
}
