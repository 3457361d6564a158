//! Ordinary `#[test]`s on the emulator, as a user writes them. They share a process and run at once.

use std::panic::catch_unwind;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use nccl::cudarc::driver::{LaunchConfig, PushKernelArg};
use nccl::cudarc::nvrtc::Ptx;
use nccl::{Comm, MemoryKind, ReduceOp::Sum};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[test]
fn each_test_has_its_own_number_of_ranks() -> Result {
    for devices in [3, 1] {
        nccl_emulator::install(devices)?;
        let size = usize::from(devices);
        let ranks = nccl::spawn_threads(|comm| {
            let device = comm.stream().context().ordinal();
            Ok::<_, nccl::Error>((comm.rank(), device, comm.all_reduce_scalar(1_u8, Sum)?))
        })?;
        assert_eq!(ranks, Vec::from_iter((0..size).map(|r| (r, r, devices))));
    }
    Ok(())
}

fn scale_and_sum(comm: Comm) -> Result<Vec<f32>> {
    let stream = comm.stream();
    let scale = (stream.context().load_module(Ptx::from_src(""))?).load_function("scale")?;
    let (x, mut y) = (
        stream.clone_htod(&[1.0_f32, 2.0])?,
        stream.alloc_zeros::<f32>(2)?,
    );
    let factor = comm.rank() as f32 + 1.0;
    let mut launch = stream.launch_builder(&scale);
    launch.arg(&x).arg(&mut y).arg(&2_u32).arg(&factor);
    // SAFETY: the arguments are those of the model.
    unsafe { launch.launch(LaunchConfig::for_num_elems(2)) }?;
    comm.all_reduce_in_place(&mut y, Sum)?;
    comm.synchronize()?;
    Ok(stream.clone_dtoh(&y)?)
}

#[test]
fn a_closure_stands_in_for_a_kernel() -> Result {
    nccl_emulator::install(4)?;
    nccl_emulator::model("scale", |launch| {
        let (len, factor) = (
            launch.argument::<u32>(2) as usize,
            launch.argument::<f32>(3),
        );
        let (x, y) = (launch.input::<f32>(0, len), launch.output::<f32>(1, len));
        move || {
            y.update(|y| {
                y.iter_mut()
                    .zip(x.read())
                    .for_each(|(y, x)| *y = factor * x)
            })
        }
    });
    assert_eq!(nccl::spawn_threads(scale_and_sum)?, [[10.0, 20.0]; 4]);
    Ok(())
}

#[test]
#[should_panic(expected = "rank 1 expects five ranks")]
fn one_ranks_failed_assertion_fails_the_test() {
    nccl_emulator::install(2).unwrap();
    let _ = nccl::spawn_threads(|comm| {
        let mut x = comm.alloc::<f32>(5000, MemoryKind::Registered)?;
        comm.all_reduce_in_place(&mut x, Sum)?;
        assert!(
            comm.rank() != 1 || comm.size() == 5,
            "rank 1 expects five ranks"
        );
        comm.all_reduce_in_place(&mut x, Sum)?;
        comm.synchronize()
    });
}

#[derive(Debug)]
enum Own {
    Nccl(#[expect(dead_code, reason = "a failed test prints it")] nccl::Error),
    BadShard(usize),
}

impl From<nccl::Error> for Own {
    fn from(error: nccl::Error) -> Self {
        Self::Nccl(error)
    }
}

/// The last rank fails, while each of the others waits for it in another way.
fn fail_among_waiting_ranks(fail: impl Fn() -> Own + Sync) -> std::result::Result<Vec<()>, Own> {
    nccl_emulator::install(6).unwrap();
    let waiting = AtomicUsize::new(0);
    nccl::spawn_threads(|comm| {
        let mesh = comm.mesh(&[("dp", 3), ("tp", 2)])?;
        let mut x = comm.alloc::<f32>(8, MemoryKind::Plain)?;
        waiting.fetch_add(1, Ordering::Relaxed);
        match comm.rank() {
            // No rank waits for this one, or its leaving could be the first failure.
            0 => return Ok(()),
            1 => mesh["dp"].all_reduce_in_place(&mut x, Sum)?,
            2 => drop(comm.without_deadline().recv_bytes(5)?),
            3 => comm.recv(&mut x, 5)?,
            4 => mesh["tp"].send(&x, 1)?,
            _ => {
                while waiting.load(Ordering::Relaxed) < 6 {
                    std::thread::yield_now();
                }
                // It has a call in flight that no rank will answer.
                mesh["tp"].all_reduce_in_place(&mut x, Sum)?;
                return Err(fail());
            }
        }
        Ok(comm.synchronize()?)
    })
}

#[test]
fn the_first_error_is_returned_and_ends_every_wait() {
    let outcome = fail_among_waiting_ranks(|| Own::BadShard(7));
    assert!(matches!(outcome, Err(Own::BadShard(7))), "{outcome:?}");
}

#[test]
fn the_first_panic_is_resumed_with_its_value() {
    let outcome = catch_unwind(|| fail_among_waiting_ranks(|| std::panic::panic_any(7_u8)));
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&7_u8));
}

#[test]
fn a_failure_stays_within_its_test() -> Result {
    let (has_launched, is_waiting, has_failed) =
        (Barrier::new(2), Barrier::new(2), Barrier::new(2));
    let failing_test = || {
        nccl_emulator::install(2).unwrap();
        let outcome = nccl::spawn_threads(|comm| {
            let mut x = comm.alloc::<f32>(8, MemoryKind::Plain)?;
            if comm.rank() == 0 {
                comm.all_reduce_in_place(&mut x, Sum)?;
                has_launched.wait();
                is_waiting.wait();
                return Err(Own::BadShard(0));
            }
            Ok(comm.without_deadline().recv_bytes(0)?)
        });
        has_failed.wait();
        assert!(matches!(outcome, Err(Own::BadShard(0))), "{outcome:?}");
    };
    nccl_emulator::install(2)?;
    std::thread::scope(|threads| {
        threads.spawn(failing_test);
        nccl::spawn_threads(|comm| {
            let mut x = comm.alloc::<f32>(8, MemoryKind::Plain)?;
            if comm.rank() == 0 {
                has_launched.wait();
                comm.all_reduce_in_place(&mut x, Sum)?;
                is_waiting.wait();
            } else {
                has_failed.wait();
                comm.all_reduce_in_place(&mut x, Sum)?;
            }
            comm.synchronize()
        })
    })?;
    Ok(())
}

#[test]
fn a_last_call_that_is_never_answered_is_an_error() -> Result {
    nccl_emulator::install(2)?;
    // The buffer keeps the communicator from being dropped.
    for (returns_buffer, ignores_error) in [(false, false), (true, false), (false, true)] {
        let outcome = nccl::spawn_threads(|comm| {
            let mut buffer = comm.alloc::<u8>(1, MemoryKind::Plain)?;
            if comm.rank() == 0 {
                comm.recv(&mut buffer, 1)?;
                assert!(!ignores_error || comm.synchronize().is_err());
            }
            Ok::<_, nccl::Error>((returns_buffer && comm.rank() == 0).then_some(buffer))
        });
        let error = outcome.unwrap_err().to_string();
        assert!(
            error.contains("rank 1 aborted") && error.contains("it left"),
            "{error}"
        );
    }
    Ok(())
}

#[test]
fn an_abort_frees_nothing_under_queued_kernels() -> Result {
    nccl_emulator::install(1)?;
    let comm = nccl::spawn_threads(Ok::<_, nccl::Error>)?.remove(0);
    let (x, mut y) = (
        comm.stream().clone_htod(&[1_u8])?,
        comm.stream().alloc_zeros(1)?,
    );
    let hold = nccl_emulator::hold(comm.stream().cu_stream());
    (0..200).try_for_each(|_| comm.all_reduce(&x, &mut y, Sum))?;
    // The emulator would end the process here.
    comm.abort_handle().abort();
    drop(hold);
    comm.stream().synchronize()?;
    assert!(comm.status().is_err());
    Ok(())
}

#[test]
fn ranks_that_recover_succeed() -> Result {
    nccl_emulator::install(3)?;
    let (folder, all_connected) = (std::env::temp_dir(), Barrier::new(3));
    let sizes = nccl::spawn_threads(|comm| {
        all_connected.wait();
        if comm.rank() == 2 {
            comm.abort_handle().abort();
            return Ok(0);
        }
        assert!(!comm.barrier().unwrap_err().communicator_survived());
        let comm = comm.regroup(&[0, 1], &nccl::launch::FileRendezvous::new(&folder))?;
        comm.all_reduce_scalar(1, Sum)
    })?;
    assert_eq!(sizes, [2, 2, 0]);
    Ok(())
}

#[test]
fn a_rank_may_close_or_return_its_communicator() -> Result {
    nccl_emulator::install(2)?;
    nccl::spawn_threads(Comm::close)?;
    let comms = nccl::spawn_threads(Ok::<_, nccl::Error>)?;
    nccl::connect(&comms)?;
    Ok(comms.iter().try_for_each(Comm::synchronize)?)
}

#[test]
fn a_bad_list_of_devices_is_refused() -> Result {
    nccl_emulator::install(2)?;
    for (devices, text) in [(&[][..], "is empty"), (&[0, 2], "GPU 2, but only 2")] {
        let outcome = Comm::builder().spawn_threads_on(devices, |comm| comm.barrier());
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(text), "{error}");
    }
    Ok(())
}
