//! Large ordered sums, whose messages go through a second communicator.
//!
//! The cases that also take NCCL's path show that their programs work without the options.

use std::error::Error;
use std::time::{Duration, Instant};

use nccl::AllReducePath::{self, Nccl, Ordered, Pipelined};
use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::CudaContext;
use nccl::{AllReduce, Comm, CommBuilder, DataType, Graph, SendTo, UniqueId, Version};
use nccl_harness::fixture::{
    Fixture, assert_same, assert_says, builder, deadline, download, terms_of,
};
use nccl_harness::{Result, Suite, why};

use crate::launches::{LEN, summed};
use crate::messages::{REPEATS, large};
use crate::numbers::{assert_bits, values};
use crate::worlds::{Body, assert_path, case};

const BUFFERS: &str = "NCCL_EMULATOR_BUFFERS_SENDS";

pub fn register(suite: &mut Suite) {
    let crosses: Body = |fixture, _| send_crosses(fixture, &fixture.comm);
    for path in [Nccl, Pipelined, Ordered] {
        case(suite, path, "a_send_crosses_sums", crosses)
            .env(BUFFERS, 1)
            .on("p2,p3,t2");
    }
    let shares: Body = |fixture, _| on_its_own(fixture, builder().split_share(true));
    (case(suite, Ordered, "a_send_crosses_with_split_share", shares)
        .env(BUFFERS, 1)
        .on("p2"))
    .needs_nccl(Version::new(2, 18, 1));
    let nonblocking: Body = |fixture, _| on_its_own(fixture, builder().blocking(false));
    case(suite, Ordered, "a_send_crosses_nonblocking", nonblocking)
        .env(BUFFERS, 1)
        .on("p2");
    case(suite, Ordered, "a_send_crosses_on_2_12", crosses)
        .env(BUFFERS, 1)
        .env("NCCL_EMULATOR_VERSION", "2.12.10")
        .emulator_only(why::OTHER_RELEASE)
        .on("p2");
    for path in [Nccl, Ordered] {
        case(suite, path, "two_communicators", two_communicators).on("p2");
        case(suite, path, "two_communicators_on_2_25", two_communicators)
            .env("NCCL_EMULATOR_VERSION", "2.25.1")
            .emulator_only(why::OTHER_RELEASE)
            .on("p2");
    }
    (case(suite, Ordered, "one_thread_drives_a_chain", a_chain).on("t4"))
        .env("NCCL_EMULATOR_VERSION", "2.25.1")
        .emulator_only(why::OTHER_RELEASE);
    (case(suite, Ordered, "a_spawned_rank_fails", a_spawned_rank_fails).on("t2"))
        .emulator_only(why::OTHER_MACHINE);
    (case(suite, Ordered, "a_send_crosses_with_one_id_for_all", shares).on("p2"))
        .env(BUFFERS, 1)
        .env("NCCL_COMM_ID", "127.0.0.1:1")
        .emulator_only(why::HOST_ONLY);
    (case(suite, Ordered, "a_send_crosses_after_from_raw", adopted).on("p2,p3")).env(BUFFERS, 1);
    (case(suite, Ordered, "only_a_large_sum_sends", only_large_sends).on("p2"))
        .emulator_only(why::INJECTS);
    case(suite, Ordered, "a_large_sum_after_a_graph", after_a_graph).on("p2");
    case(suite, Ordered, "a_large_sum_after_connect", after_connect).on("p2");
    (case(suite, Ordered, "the_second_is_counted", is_counted).on("p2"))
        .needs_nccl(Version::new(2, 29, 7));
    (case(suite, Ordered, "every_end_frees_the_second", is_freed).on("t2"))
        .emulator_only(why::FREE_MEMORY);
}

fn on_its_own(fixture: &Fixture, options: CommBuilder) -> Result {
    let comm = fixture.join(options)?;
    send_crosses(fixture, &comm)?;
    fixture.close(comm)
}

/// Rank 0 sends before the sums, into NCCL's buffer, and rank 1 receives after them.
fn send_crosses(fixture: &Fixture, comm: &Comm) -> Result {
    fixture.between_barriers(|| Ok(comm.connect()?))?;
    let (mut x, mut y, mut message) = (large(fixture)?, large(fixture)?, fixture.terms(7)?);
    fixture.together(comm, || {
        if comm.rank() == 0 {
            comm.send(&message, 1)?;
        }
        comm.all_reduce_in_place(&mut x, Sum)?;
        comm.reduce_in_place(&mut y, Sum, 1)?;
        match comm.rank() {
            1 => comm.recv(&mut message, 0),
            _ => Ok(()),
        }
    })?;
    let (sender, reduced) = match comm.rank() {
        1 => (0, summed(fixture, 1)),
        rank => (rank, values(rank, LEN)),
    };
    // NCCL adds three terms in an order of its own.
    if comm.size() == 2 || comm.all_reduce_paths().is_reproducible {
        assert_bits(fixture, &x, &summed(fixture, 1).repeat(REPEATS))?;
        assert_bits(fixture, &y, &reduced.repeat(REPEATS))?;
    }
    fixture.assert_holds(&message, &terms_of(sender, 7))
}

/// They share a stream, and rank 0 groups their sums. From 2.26 on NCCL sorts a group's communicators, so
/// rank 1 may list them the other way round. Before, it keeps their order, so rank 1 need not group them.
fn two_communicators(fixture: &Fixture, _: AllReducePath) -> Result {
    let (comm, other) = (&*fixture.comm, fixture.join(builder())?);
    fixture.between_barriers(|| Ok(comm.connect().and_then(|()| other.connect())?))?;
    let (mut x, mut y) = (large(fixture)?, large(fixture)?);
    fixture.together(comm, || {
        let mut sums =
            [(comm, &mut x), (&other, &mut y)].map(|(comm, x)| (comm, AllReduce::in_place(x, Sum)));
        if comm.rank() == 1 && nccl::version()? < Version::new(2, 26, 2) {
            sums.into_iter().try_for_each(|(comm, sum)| comm.run(sum))?;
        } else {
            sums.rotate_left(comm.rank());
            nccl::group(|group| {
                sums.into_iter()
                    .try_for_each(|(comm, sum)| group.add(comm, sum))
            })?;
        }
        other.synchronize()
    })?;
    for sums in [x, y] {
        assert_bits(fixture, &sums, &summed(fixture, 1).repeat(REPEATS))?;
    }
    fixture.close(other)
}

/// GPU 1 is in both communicators, which have yet to connect.
fn a_chain(fixture: &Fixture, _: AllReducePath) -> Result {
    if fixture.rank() > 0 {
        return Ok(());
    }
    let stream = |gpu| CudaContext::new(gpu).map(|context| context.default_stream());
    let (streams, mut ranks) = ([stream(0)?, stream(1)?, stream(2)?], Vec::new());
    for pair in streams.windows(2) {
        for comm in builder().init_many(pair, &UniqueId::new()?, 0, 2)? {
            ranks.push((comm.stream().clone_htod(&vec![1.0_f32; 1 << 20])?, comm));
        }
    }
    nccl::group(|group| {
        (ranks.iter_mut()).try_for_each(|(x, comm)| group.add(comm, AllReduce::in_place(x, Sum)))
    })?;
    for (x, comm) in &ranks {
        assert_same(&download(comm, x)?, &vec![2.0; 1 << 20]);
    }
    Ok(())
}

/// Rank 0's first message must wait where the abort reaches it.
fn a_spawned_rank_fails(fixture: &Fixture, _: AllReducePath) -> Result {
    if fixture.rank() > 0 {
        return Ok(());
    }
    let outcome = builder().spawn_threads(
        |comm| -> std::result::Result<(), Box<dyn Error + Send + Sync>> {
            let message = comm.stream().alloc_zeros::<u8>(1)?;
            let mut x = comm.stream().alloc_zeros::<f32>(1 << 20)?;
            if comm.rank() > 0 {
                std::thread::sleep(Duration::from_millis(300));
                return Err("it gave up".into());
            }
            Ok(nccl::group(|group| {
                group.add(&comm, AllReduce::in_place(&mut x, Sum))?;
                group.add(&comm, SendTo::new(&message, 1))
            })?)
        },
    );
    assert_says(outcome.err().ok_or("it passed")?, &["it gave up"]);
    Ok(())
}

/// It has no second, and the ranks gather their terms in several chunks.
fn adopted(fixture: &Fixture, path: AllReducePath) -> Result {
    let handle = fixture.join(builder().reproducible(false))?.into_raw()?;
    // SAFETY: the handle is ready, and nothing else has it.
    let comm = unsafe { builder().from_raw(fixture.stream.clone(), handle) }?;
    assert_path(&comm, DataType::F32, 1, path);
    send_crosses(fixture, &comm)?;

    // The last chunk is short, and the parts begin inside chunks.
    let len = fixture.size() * ((12 << 20) / 4 / fixture.size() + 3);
    let terms = |rank| values::<f32>(rank, LEN).repeat(len.div_ceil(LEN))[..len].to_vec();
    let sums = &summed(fixture, 1).repeat(len.div_ceil(LEN))[..len];
    let (mut x, mut y) = (
        fixture.upload(&terms(comm.rank()))?,
        fixture.upload(&terms(comm.rank()))?,
    );
    fixture.together(&comm, || {
        comm.all_reduce_in_place(&mut x, Sum)?;
        comm.reduce_scatter_in_place(&mut y, Sum)
    })?;
    assert_bits(fixture, &x, sums)?;
    let (mut expected, part) = (terms(comm.rank()), len / comm.size());
    let own = comm.rank() * part..(comm.rank() + 1) * part;
    expected[own.clone()].copy_from_slice(&sums[own]);
    assert_bits(fixture, &y, &expected)?;
    fixture.close(comm)
}

/// Gathering a large one would be right too, but slow.
fn only_large_sends(fixture: &Fixture, _: AllReducePath) -> Result {
    let (comm, mut x) = (fixture.new_comm(builder())?, large(fixture)?);
    let failure = nccl_emulator::fail_once("ncclSend", 3, 0);
    fixture.together(&comm, || {
        comm.all_reduce_in_place(&mut x.slice_mut(..LEN), Sum)
    })?;
    assert!(!failure.has_happened());
    let outcome = comm.all_reduce_in_place(&mut x, Sum);
    assert!(outcome.is_err());
    fixture.barrier();
    Ok(())
}

/// The second communicator too must keep a graph.
fn after_a_graph(fixture: &Fixture, _: AllReducePath) -> Result {
    let comm = fixture.new_comm(builder())?;
    let mut graph = Graph::new(&comm, large(fixture)?);
    fixture.together(&comm, || {
        graph.record(|recorder, mut x| recorder.all_reduce_in_place(&mut x, Sum))?;
        graph.replay().and_then(|()| graph.replay())
    })?;
    let mut x = fixture.between_barriers(|| Ok(graph.into_buffers()))?;
    fixture.together(&comm, || comm.all_reduce_in_place(&mut x, Sum))?;
    assert_bits(fixture, &x, &summed(fixture, 3).repeat(REPEATS))?;
    fixture.close(comm)
}

/// Rank 1 calls only once rank 0's call has returned.
fn after_connect(fixture: &Fixture, _: AllReducePath) -> Result {
    let (comm, mut x) = (fixture.new_comm(builder())?, large(fixture)?);
    comm.connect()?;
    for rank in 0..comm.size() {
        if comm.rank() == rank {
            comm.all_reduce_in_place(&mut x, Sum)?;
        }
        fixture.barrier();
    }
    comm.synchronize()?;
    assert_bits(fixture, &x, &summed(fixture, 1).repeat(REPEATS))?;
    fixture.close(comm)
}

fn is_counted(fixture: &Fixture, _: AllReducePath) -> Result {
    let [one, two] = [false, true].map(|has_second| {
        let comm = fixture.new_comm(builder().reproducible(has_second))?;
        comm.connect()?;
        let total = comm.memory_stats()?.total;
        fixture.close(comm).map(|()| total)
    });
    assert!(one? < two?);
    Ok(())
}

fn is_freed(fixture: &Fixture, _: AllReducePath) -> Result {
    let ends: [fn(Comm) -> nccl::Result<()>; 4] = [
        Comm::close,
        |comm| {
            comm.abort_handle().abort();
            Ok(())
        },
        |comm| comm.revoke(),
        |comm| {
            let stream = comm.stream().clone();
            // SAFETY: the handle is ready, and nothing else has it.
            unsafe { Comm::from_raw(stream, comm.into_raw()?) }?.close()
        },
    ];
    let free = || Result::<_>::Ok(fixture.stream.context().mem_get_info()?.0);
    for (index, end) in ends.into_iter().enumerate() {
        let [without, with] = [false, true].map(|has_second| {
            let comm = fixture.new_comm(builder().reproducible(has_second))?;
            let before = fixture.between_barriers(free)?;
            fixture.between_barriers(|| Ok(end(comm)?))?;
            Result::<_>::Ok((before, fixture.between_barriers(free)?))
        });
        let (of_one, before) = (without.map(|(before, after)| after - before)?, with?.0);
        assert!(of_one > 0);
        // Some ends leave it to a thread.
        let start = Instant::now();
        while free()? != before + 2 * of_one {
            assert!(start.elapsed() < deadline(), "end {index} keeps it");
            std::thread::yield_now();
        }
        fixture.barrier();
    }
    Ok(())
}
