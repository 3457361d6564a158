//! What needs several GPUs, NVSwitch, multi-node NVLink or an old GPU, and so runs on the emulator.

use std::time::Duration;

use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::{CudaContext, CudaSlice};
use nccl::launch::FileRendezvous;
use nccl::{AllReduce, Comm, Error, Graph, MemoryKind};
use nccl_emulator::hold;
use nccl_harness::fixture::{Fixture, assert_fails, builder, download, terms_of};
use nccl_harness::{Options, Rank, Result, Suite, why};

use crate::cases::{name_of, named_case};

const SHORT: Duration = Duration::from_millis(300);

pub fn register(suite: &mut Suite) {
    for version in ["2.12.10", "2.15.1", "2.22.3"] {
        let name = format!("hardware::all_devices_reach_earlier_buffers::{version}");
        (suite.case(name, |rank| all_devices_reach_earlier_buffers(rank)))
            .env("NCCL_EMULATOR_VERSION", version)
            .emulator_only(why::OTHER_MACHINE)
            .on("p1");
    }
    add(suite, "t2,t4", threads_reach_each_others_pools).env("NCCL_EMULATOR_VERSION", "2.15.1");
    add(suite, "t2", init_has_a_large_stack).env("NCCL_MNNVL_ENABLE", 1);
    add(suite, "p2", a_wait_hears_of_an_abort_on_another_host)
        .env("NCCL_MNNVL_ENABLE", 1)
        .env("NCCL_HOSTID", "host-{rank}");
    add(suite, "t2", windows_keep_one_offset).env("NCCL_NVLS_ENABLE", 1);
    add(suite, "t2", regroup_reports_stuck_copy_engines).env("NCCL_CTA_POLICY", 2);
    add(suite, "t2", regroup_follows_a_cancelled_kernel_in_a_window);
    add(suite, "t2", copy_engines_take_the_default_stream)
        .env("NCCL_EMULATOR_VERSION", "2.28.9")
        .env("NCCL_CTA_POLICY", 2);
    add(suite, "t2", nothing_is_allocated_after_init)
        .env("NCCL_RS_CHECK", 1)
        .env("NCCL_EMULATOR_DRIVER_WAITS", 1);
    add(suite, "t2", a_load_holds_up_no_other_gpu).env("NCCL_EMULATOR_DRIVER_WAITS", 1);
    add(suite, "t2", a_gpu_needs_no_pool).env("NCCL_EMULATOR_NO_POOLS", 1);
}

fn add<'s>(
    suite: &'s mut Suite,
    layouts: &str,
    body: impl Fn(&Fixture) -> Result + Send + Sync + 'static,
) -> &'s mut Options {
    (named_case(suite, name_of(&body), body).emulator_only(why::OTHER_MACHINE)).on(layouts)
}

fn all_devices_reach_earlier_buffers(_: &Rank) -> Result {
    let mut buffers = Vec::new();
    for device in 0..nccl::device_count()? {
        buffers.push(
            CudaContext::new(device)?
                .default_stream()
                .clone_htod(&[1; 5])?,
        );
    }
    let comms = builder().all_devices()?;
    nccl::group(|g| {
        let mut ranks = comms.iter().zip(&mut buffers);
        ranks.try_for_each(|(comm, buffer)| g.add(comm, AllReduce::in_place(buffer, Sum)))
    })?;
    for (comm, buffer) in comms.iter().zip(buffers) {
        comm.synchronize()?;
        assert_eq!(download(comm, &buffer)?, [2; 5]);
    }
    Ok(())
}

/// The fused call receives into the crate's own pool memory.
fn threads_reach_each_others_pools(fixture: &Fixture) -> Result {
    fixture.assert_usable(&fixture.comm)?;
    let mut buffers = small_buffers(fixture)?;
    fixture.comm.all_reduce_fused(&mut buffers, Sum)?;
    fixture.assert_holds(&buffers[0], &fixture.sums(3))
}

/// Enough for a fused call to pack them.
fn small_buffers(fixture: &Fixture) -> Result<Vec<CudaSlice<i32>>> {
    (0..40).map(|_| fixture.terms(3)).collect()
}

fn init_has_a_large_stack(fixture: &Fixture) -> Result {
    use_a_child(fixture)
}

fn nothing_is_allocated_after_init(fixture: &Fixture) -> Result {
    use_a_child(fixture)
}

fn use_a_child(fixture: &Fixture) -> Result {
    let child = fixture.comm.split(Some(0), 0)?;
    fixture.assert_usable(&child.ok_or("no child")?)
}

/// Rank 0's cancelled kernel writes its garbage straight into the other host's GPU.
fn a_wait_hears_of_an_abort_on_another_host(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder())?;
    let mut terms = fixture.terms(33)?;
    let held = (comm.rank() == 0).then(|| hold(comm.stream().cu_stream()));
    comm.all_reduce_in_place(&mut terms, Sum)?;
    if let Some(held) = held {
        std::thread::scope(|scope| {
            scope.spawn(|| comm.abort_handle().abort());
            // An abort may give the others half a second's notice before it cancels.
            std::thread::sleep(Duration::from_millis(500) + SHORT);
            drop(held);
        });
    } else {
        comm.stream().synchronize()?;
        assert_ne!(download(&comm, &terms)?, fixture.sums(33));
        assert_fails(comm.synchronize(), "rank 0 aborted the communicator");
    }
    Ok(())
}

/// Makes two new windows: while only rank 1 still has an old one, and when none has.
fn windows_keep_one_offset(fixture: &Fixture) -> Result {
    let comm = &*fixture.comm;
    let old = Some(comm.alloc::<i32>(33, MemoryKind::Window)?).filter(|_| comm.rank() == 1);
    let mut early = comm.alloc::<i32>(33, MemoryKind::Window)?;
    drop(old);
    let mut late = comm.alloc::<i32>(33, MemoryKind::Window)?;
    for buffer in [&mut early, &mut late] {
        (comm.stream()).memcpy_htod(&terms_of(comm.rank(), 33), &mut buffer.as_view_mut())?;
        fixture.together(comm, || comm.all_reduce_in_place(buffer, Sum))?;
        assert_eq!(download(comm, &buffer.as_view())?, fixture.sums(33));
    }
    assert_eq!(early.kind(), MemoryKind::Plain);
    assert_eq!(late.kind(), MemoryKind::Window);
    Ok(())
}

/// Rank 0 makes an all-gather that rank 1 skips, and then goes on alone.
fn regroup_after_a_stuck_all_gather(fixture: &Fixture) -> Result<Option<nccl::Result<Comm>>> {
    let stream = fixture.stream.context().new_stream()?;
    let id = fixture.share_id(nccl::UniqueId::new)?;
    let comm = (builder().timeout(4 * SHORT)).init(stream, &id, fixture.rank(), 2)?;
    let mut window = comm.alloc::<i32>(2, MemoryKind::Window)?;
    let regrouped = (comm.rank() == 0).then(|| {
        comm.all_gather_in_place(&mut window)?;
        comm.regroup(&[0], &FileRendezvous::new(fixture.world.scratch_dir()))
    });
    fixture.barrier();
    Ok(regrouped)
}

fn regroup_reports_stuck_copy_engines(fixture: &Fixture) -> Result {
    if let Some(regrouped) = regroup_after_a_stuck_all_gather(fixture)? {
        let error = assert_fails(regrouped, "copy engines");
        assert!(matches!(error, Error::Timeout { .. }));
    }
    Ok(())
}

fn regroup_follows_a_cancelled_kernel_in_a_window(fixture: &Fixture) -> Result {
    if let Some(regrouped) = regroup_after_a_stuck_all_gather(fixture)? {
        regrouped?.barrier()?;
    }
    Ok(())
}

fn copy_engines_take_the_default_stream(fixture: &Fixture) -> Result {
    let comm = fixture.comm.on(&fixture.stream.context().default_stream());
    let mut window = comm.alloc::<u64>(2, MemoryKind::Window)?;
    (comm.stream()).memcpy_htod(&[comm.rank() as u64 + 1; 2], &mut window.as_view_mut())?;
    comm.all_gather_in_place(&mut window)?;
    assert_eq!(download(&comm, &window.as_view())?, [1, 2]);
    Ok(())
}

/// Rank 0's load of the pack kernel waits for its GPU, which waits until rank 1 has made its call.
fn a_load_holds_up_no_other_gpu(fixture: &Fixture) -> Result {
    let comm = &*fixture.comm;
    let mut buffers = small_buffers(fixture)?;
    // Connects the ranks, so that a launch waits for no peer.
    fixture.assert_usable(comm)?;
    std::thread::scope(|scope| {
        let held = (comm.rank() == 0).then(|| hold(fixture.side.cu_stream()));
        if held.is_none() {
            std::thread::sleep(SHORT);
        }
        let call = scope.spawn(|| comm.all_reduce_fused(&mut buffers, Sum));
        while held.is_none() && !call.is_finished() {
            std::thread::sleep(Duration::from_millis(1));
        }
        fixture.barrier();
        drop(held);
        call.join().expect("the call does not panic")
    })?;
    fixture.assert_holds(&buffers[39], &fixture.sums(3))
}

fn a_gpu_needs_no_pool(fixture: &Fixture) -> Result {
    let comm = &*fixture.comm;
    let mut buffers = small_buffers(fixture)?;
    comm.all_reduce_fused(&mut buffers, Sum)?;
    fixture.assert_holds(&buffers[39], &fixture.sums(3))?;

    // An all-to-all in place makes a temporary copy, and two undo each other.
    let mut terms = fixture.terms(2)?;
    let swapped = [0, 1].map(|rank| terms_of(rank, 2)[comm.rank()]);
    comm.all_to_all_in_place(&mut terms)?;
    fixture.assert_holds(&terms, &swapped)?;
    let before = comm.stream().context().mem_get_info()?;
    comm.on(&fixture.side).all_to_all_in_place(&mut terms)?;
    comm.on(&fixture.side).all_to_all_in_place(&mut terms)?;
    fixture.assert_holds(&terms, &swapped)?;
    assert_eq!(comm.stream().context().mem_get_info()?, before);

    let mut graph = Graph::new(comm, terms);
    graph.record(|recorder, mut terms| recorder.all_to_all_in_place(&mut terms))?;
    graph.replay()?;
    fixture.assert_holds(graph.buffers(), &terms_of(comm.rank(), 2))
}
