//! `Comm` is `Send` and `Sync`, and one thread can drive every rank.

use std::sync::Mutex;
use std::thread;

use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::{CudaContext, CudaSlice};
use nccl::{AllReduce, Comm, SendRecv};
use nccl_harness::fixture::{Fixture, assert_same, builder, terms_of};
use nccl_harness::{Mode, Rank, Result, Suite, why};

use crate::cases::{bare_case, case};

pub fn register(suite: &mut Suite) {
    case(suite, a_handle_moves_to_another_thread);
    case(suite, threads_call_one_communicator_at_once);
    case(suite, one_thread_drives_every_rank).not_on("its ranks are one process's", |layout| {
        layout.mode == Mode::Processes
    });
    bare_case(suite, all_devices_gives_a_rank_for_each)
        .emulator_only(why::OTHER_MACHINE)
        .on("p1");
}

fn a_handle_moves_to_another_thread(fixture: &Fixture) -> Result {
    let (comm, mut buffer) = (fixture.comm.on(&fixture.stream), fixture.terms(33)?);
    let worker = thread::spawn(move || {
        comm.all_reduce_in_place(&mut buffer, Sum)?;
        nccl::Result::<_>::Ok((comm.completion()?, buffer))
    });
    let (completion, buffer) = worker.join().expect("the worker does not panic")?;
    completion.wait()?;
    fixture.assert_holds(&buffer, &fixture.sums(33))
}

/// All the calls are alike, so the ranks match whichever thread goes first.
fn threads_call_one_communicator_at_once(fixture: &Fixture) -> Result {
    let (comm, src) = (&fixture.comm, fixture.terms(33)?);
    let mut outputs = (0..4)
        .map(|_| fixture.untouched(33))
        .collect::<Result<Vec<_>>>()?;
    let calls = if fixture.world.is_emulated() { 50 } else { 3 };
    thread::scope(|scope| {
        for dst in &mut outputs {
            scope.spawn(|| {
                for _ in 0..calls {
                    comm.all_reduce(&src, dst, Sum).expect("the call launches");
                    comm.status().expect("the communicator is healthy");
                }
                comm.synchronize().expect("the calls finish");
            });
        }
    });
    outputs
        .iter()
        .try_for_each(|dst| fixture.assert_holds(dst, &fixture.sums(33)))
}

fn one_thread_drives_every_rank(fixture: &Fixture) -> Result {
    /// A rank's handle, its terms, and room for its neighbour's and for the sums.
    type LocalRank = (Comm, [CudaSlice<i32>; 3]);
    static RANKS: Mutex<Vec<LocalRank>> = Mutex::new(Vec::new());

    let buffers = [
        fixture.terms(33)?,
        fixture.untouched(33)?,
        fixture.untouched(33)?,
    ];
    RANKS
        .lock()?
        .push((fixture.comm.on(&fixture.stream), buffers));
    fixture.between_barriers(|| {
        if fixture.rank() != 0 {
            return Ok(());
        }
        let (mut ranks, size) = (RANKS.lock()?, fixture.size());
        nccl::group(|g| {
            ranks
                .iter_mut()
                .try_for_each(|(comm, [src, passed, sums])| {
                    let (next, previous) =
                        ((comm.rank() + 1) % size, (comm.rank() + size - 1) % size);
                    g.add(comm, SendRecv::new(&*src, passed, next, previous))?;
                    g.add(comm, AllReduce::new(&*src, sums, Sum))
                })
        })?;
        Ok(ranks.iter().try_for_each(|(comm, _)| comm.synchronize())?)
    })?;

    let own = |(comm, _): &mut LocalRank| comm.rank() == fixture.rank();
    let entry = RANKS.lock()?.extract_if(.., own).next();
    let (_, [_, passed, sums]) = entry.ok_or("this rank's entry is gone")?;
    fixture.assert_holds(&passed, &terms_of(fixture.neighbours().1, 33))?;
    fixture.assert_holds(&sums, &fixture.sums(33))
}

fn all_devices_gives_a_rank_for_each(_: &Rank) -> Result {
    let comms = builder().all_devices()?;
    assert_eq!(comms.len(), CudaContext::device_count()? as usize);
    let mut buffers = Vec::new();
    for (rank, comm) in comms.iter().enumerate() {
        assert_eq!((comm.rank(), comm.size()), (rank, comms.len()));
        assert_eq!(comm.stream().context().ordinal(), rank);
        buffers.push(comm.stream().clone_htod(&[1 << rank; 5])?);
    }
    nccl::group(|g| {
        let mut ranks = comms.iter().zip(&mut buffers);
        ranks.try_for_each(|(comm, buffer)| g.add(comm, AllReduce::in_place(buffer, Sum)))
    })?;
    for (comm, buffer) in comms.iter().zip(&buffers) {
        comm.synchronize()?;
        assert_same(
            &comm.stream().clone_dtoh(buffer)?,
            &[(1 << comms.len()) - 1; 5],
        );
    }
    Ok(())
}

const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<(
        Comm,
        nccl::CommBuilder,
        nccl::Completion,
        nccl::AbortHandle,
        nccl::Error,
    )>();
};
