//! The crate gives right values, or refuses, wherever NCCL by itself would give wrong ones.

mod framework;

use std::fmt::Debug;
use std::ptr::null_mut;
use std::time::Duration;

use half::f16;
use nccl::ReduceOp::Sum;
use nccl::cudarc::driver::{CudaContext, DevicePtr};
use nccl::{
    AllReduce, Comm, CommBuffer, CtaPolicy, DataType, Element, Graph, MemoryKind, PreMulSum,
    RawBuffer, UniqueId, Version,
};
use nccl_harness::fixture::{
    Fixture, Team, assert_fails, assert_same, builder, download, terms_of,
};
use nccl_harness::{Options, Rank, Result, Suite, why};

use crate::cases::{name_of, named_case};
use framework::{Allocator, Tensor, replay};

/// 8 MiB of `i32`s.
const LARGE: usize = 2 << 20;
/// Enough `i32`s for NCCL to heed a message's registration.
const PART: usize = 8 << 10;
const LATEST: &str = "2.32.7";

type Settings = &'static [(&'static str, &'static str)];

const HOSTS: (&str, &str) = ("NCCL_HOSTID", "host-{rank}");
const CARDS: (&str, &str) = ("NCCL_IB_DISABLE", "0");
const NVSWITCH: (&str, &str) = ("NCCL_NVLS_ENABLE", "1");

#[rustfmt::skip]
pub fn register(suite: &mut Suite) {
    add(suite, "p2,t2", &[LATEST, "2.23.4"], WithAllocator, captured_all_to_all_in_place);
    add(suite, "p2,t2", &[LATEST, "2.27.7"], WithAllocator, captured_messages_between_allocators);
    add(suite, "p2,t2", &[LATEST], WithAllocator, captured_parts_between_allocators);
    add(suite, "p2", &["2.23.4"], Always, captured_messages_of_legacy_memory);
    add(suite, "p2", &[LATEST], Never(&[HOSTS]), captured_calls_between_hosts);
    add(suite, "p1", &["2.28.3", "2.19.1", "2.29.3"], Always, one_rank_scales_every_element);
    add(suite, "p2", &["2.15.1", "2.12.10"], Always, an_all_reduce_takes_any_offset);
    add(suite, "p2", &["2.15.1", "2.29.7"], Always, a_fused_sum_takes_any_offset);
    add(suite, "p2", &["2.18.1"], Never(&[HOSTS, CARDS]), sums_cross_network_cards);
    add(suite, "p2", &["2.27.3", "2.28.9"], Never(&[]), old_windows_are_registered_memory);
    add(suite, "p2", &["2.29.7", "2.27.7", "2.28.9", "2.29.2"], Always, windows_take_any_offset);
    add(suite, "p3", &["2.29.7", "2.27.7", "2.28.3", "2.29.2"], Always, windows_take_any_count);
    add(suite, "p2", &["2.28.3"], Always, windows_take_groups);
    add(suite, "p2", &["2.30.4", "2.28.9", "2.29.2"], Always, a_window_sum_follows_the_one_before);
    add(suite, "p2", &["2.30.4"], Always, a_recorded_window_sum_follows_too);
    add(suite, "t2", &[LATEST, "2.29.2"], Always, a_replay_waits_after_the_first_direct_copies);
    add(suite, "t2", &["2.30.7"], Never(&[("NCCL_EMULATOR_BLACKWELL", "1")]), so_does_a_large_all_gather_on_blackwell);
    add(suite, "p3,t4", &[LATEST, "2.21.5", "2.30.7"], Never(&[NVSWITCH]), a_split_may_reorder_gpus);
    add(suite, "p3,t4", &[LATEST, "2.27.7"], Never(&[NVSWITCH]), an_init_may_reorder_gpus);
    add(suite, "p2", &["2.30.7"], Never(&[HOSTS]), a_put_from_an_inner_window_is_refused);
    add(suite, "p2", &["2.30.7", "2.23.4"], Never(&[]), several_segments_are_not_registered);
    add(suite, "t2", &[LATEST, "2.29.7"], Never(&[NVSWITCH, ("NCCL_CTA_POLICY", "2")]), windows_may_be_dropped_unevenly);

    let refused: [(_, Settings); 5] = [
        ("2.18.1", &[("NCCL_IB_PCI_RELAXED_ORDERING", "1"), HOSTS, CARDS]),
        ("2.18.1", &[("NCCL_COLLNET_ENABLE", "1"), HOSTS, CARDS]),
        ("2.29.2", &[("NCCL_SYM_NOWIN_ENABLE", "1")]),
        ("2.30.4", &[("NCCL_SYM_NOWIN_ENABLE", "1")]),
        ("2.29.7", &[("NCCL_SYM_KERNEL", "AllReduce_AGxLL_R")]),
    ];
    for (version, settings) in refused {
        let (variable, _) = settings[0];
        let name = format!("known_faults::init_refuses::{variable}::{version}");
        let case = suite.case(name, move |rank| init_refuses(rank, variable));
        emulate(case, version, settings).on("p2").emulator_only(why::OTHER_RELEASE);
    }
    let case = suite.case(name_of(&init_refuses_once_it_is_too_late), |rank| init_refuses_once_it_is_too_late(rank));
    // The last setting only gives it a process of its own.
    emulate(case, "2.18.1", &[HOSTS, CARDS, ("NCCL_DEBUG", "WARN")]).on("p2").emulator_only(why::OTHER_RELEASE);
}

/// Where a case runs on a real GPU. There it runs once, whatever the emulator's versions.
#[derive(Clone, Copy)]
enum OnGpu {
    Always,
    /// If NCCL has `ncclMemAlloc`.
    WithAllocator,
    /// Never, since it needs these settings of the emulator's, or its hooks.
    Never(Settings),
}
use OnGpu::*;

fn add(
    suite: &mut Suite,
    layouts: &str,
    versions: &[&str],
    on_gpu: OnGpu,
    body: impl Fn(&Fixture) -> Result + Copy + Send + Sync + 'static,
) {
    for (index, version) in versions.iter().enumerate() {
        let case = named_case(suite, format!("{}::{version}", name_of(&body)), body).on(layouts);
        match on_gpu {
            Never(settings) => emulate(case, version, settings).emulator_only(why::EMULATOR_JUDGES),
            _ if index > 0 => emulate(case, version, &[]).emulator_only(why::OTHER_RELEASE),
            WithAllocator => emulate(case, version, &[]).needs_nccl(Version::new(2, 19, 1)),
            Always => emulate(case, version, &[]),
        };
    }
}

fn emulate<'o>(case: &'o mut Options, version: &str, settings: Settings) -> &'o mut Options {
    // On a GPU the variable would only cost another world.
    if !nccl_emulator::has_gpu() {
        case.env("NCCL_EMULATOR_VERSION", version);
    }
    (settings.iter()).fold(case, |case, (name, value)| case.env(name, value))
}

/// What this rank has after an all-to-all of each rank's `len` terms.
fn exchanged(fixture: &Fixture, len: usize) -> Vec<i32> {
    let part = len / fixture.size();
    let from = |rank| terms_of(rank, len)[fixture.rank() * part..][..part].to_vec();
    (0..fixture.size()).flat_map(from).collect()
}

fn captured_all_to_all_in_place(fixture: &Fixture) -> Result {
    let tensor = Tensor::terms(fixture, Allocator::Mapped, LARGE)?;
    replay(fixture, |comm| comm.all_to_all_in_place(&mut tensor.raw()))?;
    tensor.assert_holds(fixture, &exchanged(fixture, LARGE))
}

/// Round the ring from pool memory into `allocator`'s, and back.
fn captured_messages(fixture: &Fixture, allocator: Allocator) -> Result {
    let src = Tensor::terms(fixture, Allocator::Pool, LARGE)?;
    let middle = Tensor::untouched(fixture, allocator, LARGE)?;
    let dst = Tensor::untouched(fixture, Allocator::Pool, LARGE)?;
    let (next, previous) = fixture.neighbours();
    replay(fixture, |comm| {
        comm.send_recv(&src.raw(), &mut middle.raw(), next, previous)?;
        comm.send_recv(&middle.raw(), &mut dst.raw(), previous, next)
    })?;
    middle.assert_holds(fixture, &terms_of(previous, LARGE))?;
    dst.assert_holds(fixture, &terms_of(fixture.rank(), LARGE))
}

fn captured_messages_between_allocators(fixture: &Fixture) -> Result {
    captured_messages(fixture, Allocator::Mapped)
}

fn captured_messages_of_legacy_memory(fixture: &Fixture) -> Result {
    captured_messages(fixture, Allocator::Legacy)
}

fn captured_parts_between_allocators(fixture: &Fixture) -> Result {
    let (len, is_root) = (fixture.size() * PART, fixture.rank() == 0);
    let src = Tensor::terms(fixture, Allocator::Pool, len)?;
    let back = Tensor::untouched(fixture, Allocator::Pool, PART)?;
    let swapped = Tensor::untouched(fixture, Allocator::Mapped, len)?;
    let gathered = Tensor::untouched(fixture, Allocator::Mapped, len)?;
    replay(fixture, |comm| {
        let mut whole = gathered.raw();
        comm.all_to_all(&src.raw(), &mut swapped.raw())?;
        comm.gather(&src.part(0, PART).raw(), is_root.then_some(&mut whole), 0)?;
        comm.scatter(is_root.then_some(&whole), &mut back.raw(), 0)
    })?;
    swapped.assert_holds(fixture, &exchanged(fixture, len))?;
    back.assert_holds(fixture, &terms_of(fixture.rank(), PART))
}

/// A network card takes memory from `cuMemAlloc` too, and a broadcast needs its input registered.
fn captured_calls_between_hosts(fixture: &Fixture) -> Result {
    for allocator in [Allocator::Mapped, Allocator::Legacy] {
        let src = Tensor::terms(fixture, Allocator::Pool, PART)?.raw();
        let dst = Tensor::untouched(fixture, allocator, PART)?;
        replay(fixture, |comm| {
            comm.broadcast_into((comm.rank() == 0).then_some(&src), &mut dst.raw(), 0)
        })?;
        dst.assert_holds(fixture, &terms_of(0, PART))?;
        captured_messages(fixture, allocator)?;
    }
    Ok(())
}

fn one_rank_scales_every_element(fixture: &Fixture) -> Result {
    let (comm, twice) = (&*fixture.comm, PreMulSum(2.0_f32));
    // The second count needs more than NCCL's 32 blocks.
    for len in [4097, 33 * 4096 + 5] {
        let values = Vec::from_iter((1..=len).map(|value| value as f32));
        let doubled = Vec::from_iter(values.iter().map(|value| 2.0 * value));
        let mut src = fixture.upload(&values)?;
        let [mut a, mut b, mut c] = [(); 3].map(|()| fixture.upload(&values).expect("room"));
        comm.all_reduce(&src, &mut a, twice)?;
        comm.reduce(&src, Some(&mut b), twice, 0)?;
        comm.reduce_scatter(&src, &mut c, twice)?;
        comm.all_reduce_in_place(&mut src, twice)?;
        for buffer in [a, b, c, src] {
            fixture.assert_holds(&buffer, &doubled)?;
        }
    }
    Ok(())
}

fn an_all_reduce_takes_any_offset(fixture: &Fixture) -> Result {
    let (comm, len) = (&*fixture.comm, 1 + PART);
    let (mut src, mut dst) = (fixture.terms(len)?, fixture.untouched(PART)?);
    comm.all_reduce(&src.slice(1..), &mut dst, Sum)?;
    comm.all_reduce_in_place(&mut src.slice_mut(1..), Sum)?;
    let mut expected = fixture.sums(len);
    fixture.assert_holds(&dst, &expected[1..])?;
    expected[0] = terms_of(fixture.rank(), 1)[0];
    fixture.assert_holds(&src, &expected)
}

fn sums_cross_network_cards(fixture: &Fixture) -> Result {
    fixture.assert_usable(&fixture.comm)
}

fn init_refuses(rank: &Rank, variable: &str) -> Result {
    let team = Team::all(rank, CudaContext::new(rank.device())?.new_stream()?);
    let id = team.share_id(UniqueId::new)?;
    assert_fails(team.init(&builder(), &id), variable);
    Ok(())
}

/// Another library has made a communicator, so NCCL has read the variable.
fn init_refuses_once_it_is_too_late(rank: &Rank) -> Result {
    let (api, mut comm) = (nccl::sys::load()?.api(), null_mut());
    let _context = CudaContext::new(rank.device())?;
    // SAFETY: there is room for one communicator, which nothing else uses.
    unsafe {
        assert_eq!(
            (api.ncclCommInitAll)(&mut comm, 1, &(rank.device() as i32)).0,
            0
        );
        assert_eq!((api.ncclCommDestroy)(comm).0, 0);
    }
    init_refuses(rank, "NCCL_IB_PCI_RELAXED_ORDERING")
}

fn window<T: Element>(fixture: &Fixture, values: &[T]) -> Result<CommBuffer<T>> {
    let comm = &*fixture.comm;
    let mut window = fixture.together(comm, || comm.alloc(values.len(), MemoryKind::Window))?;
    fixture
        .stream
        .memcpy_htod(values, &mut window.as_view_mut())?;
    comm.synchronize()?;
    Ok(window)
}

#[track_caller]
fn assert_window<T>(fixture: &Fixture, window: &CommBuffer<T>, expected: &[T]) -> Result
where
    T: Element + PartialEq + Debug,
{
    fixture.comm.synchronize()?;
    assert_same(&download(&fixture.comm, &window.as_view())?, expected);
    Ok(())
}

/// `times` each of 1, 2, 3 and so on, which is exact.
fn halves(times: usize, len: usize) -> Vec<f16> {
    Vec::from_iter((1..=len).map(|value| f16::from_f32((times * value) as f32)))
}

fn old_windows_are_registered_memory(fixture: &Fixture) -> Result {
    assert_eq!(window(fixture, &[0_u8])?.kind(), MemoryKind::Registered);
    Ok(())
}

fn windows_take_any_offset(fixture: &Fixture) -> Result {
    let (comm, size) = (&*fixture.comm, fixture.size());
    let mut both = window(fixture, &halves(1, 9))?;
    comm.all_reduce_in_place(&mut both.as_view_mut().slice_mut(1..), Sum)?;
    assert_window(
        fixture,
        &both,
        &[&halves(1, 1), &halves(size, 9)[1..]].concat(),
    )?;

    // Only rank 0's source is out of line.
    let skip = usize::from(fixture.rank() == 0);
    let src = fixture.upload(&[halves(0, skip), halves(1, 8)].concat())?;
    let mut dst = window(fixture, &halves(0, 8 * size))?;
    comm.all_gather(&src.slice(skip..), &mut dst)?;
    assert_window(fixture, &dst, &halves(1, 8).repeat(size))
}

fn windows_take_any_count(fixture: &Fixture) -> Result {
    let (comm, rank, size) = (&*fixture.comm, fixture.rank(), fixture.size());
    let mut bytes = window(fixture, &vec![rank as u8; 5 * size])?;
    comm.all_gather_in_place(&mut bytes)?;
    let ranks = Vec::from_iter((0..5 * size).map(|index| (index / 5) as u8));
    assert_window(fixture, &bytes, &ranks)?;

    let src = window(fixture, &halves(1, 3 * size))?;
    let mut dst = window(fixture, &halves(0, 3))?;
    comm.reduce_scatter(&src, &mut dst, Sum)?;
    assert_window(fixture, &dst, &halves(size, 3 * size)[3 * rank..][..3])
}

fn windows_take_groups(fixture: &Fixture) -> Result {
    let mut windows = [
        window(fixture, &halves(1, 64))?,
        window(fixture, &halves(1, 8))?,
    ];
    nccl::group(|g| {
        (windows.iter_mut()).try_for_each(|one| g.add(&fixture.comm, AllReduce::in_place(one, Sum)))
    })?;
    (windows.iter())
        .try_for_each(|one| assert_window(fixture, one, &halves(fixture.size(), one.len())))
}

fn a_window_sum_follows_the_one_before(fixture: &Fixture) -> Result {
    let mut buffer = window(fixture, &halves(1, 8))?;
    // On the emulator, so that no poll of the crate's finds the first one finished.
    let stream = fixture.stream.cu_stream();
    fixture.assert_usable(&fixture.comm)?;
    let held = (fixture.world.is_emulated()).then(|| nccl_emulator::hold(stream));
    fixture.comm.all_reduce_in_place(&mut buffer, Sum)?;
    fixture.comm.all_reduce_in_place(&mut buffer, Sum)?;
    drop(held);
    assert_window(fixture, &buffer, &halves(fixture.size().pow(2), 8))
}

fn a_recorded_window_sum_follows_too(fixture: &Fixture) -> Result {
    let mut graph = Graph::new(&fixture.comm, window(fixture, &halves(1, 8))?);
    graph.record(|recorder, mut buffer| {
        recorder.all_reduce_in_place(&mut buffer, Sum)?;
        recorder.all_reduce_in_place(&mut buffer, Sum)
    })?;
    graph.replay()?;
    assert_window(fixture, graph.buffers(), &halves(fixture.size().pow(2), 8))
}

fn a_replay_waits_after_the_first_direct_copies(fixture: &Fixture) -> Result {
    replay_after_one_all_gather(fixture, CtaPolicy::Zero, 8)
}

fn so_does_a_large_all_gather_on_blackwell(fixture: &Fixture) -> Result {
    replay_after_one_all_gather(fixture, CtaPolicy::Default, (8 << 20) + 4)
}

fn replay_after_one_all_gather(fixture: &Fixture, policy: CtaPolicy, part: usize) -> Result {
    let comm = fixture.join(builder().cta_policy(policy))?;
    let mut ranks = fixture.together(&comm, || comm.alloc::<u8>(2 * part, MemoryKind::Window))?;
    fixture.together(&comm, || comm.all_gather_in_place(&mut ranks))?;
    let mut graph = Graph::new(&comm, ranks);
    fixture.between_barriers(|| {
        Ok(graph.record(|recorder, mut ranks| recorder.all_gather_in_place(&mut ranks))?)
    })?;
    // Twice, since the late rank's flag is left over for the next replay too.
    for round in 0..2 {
        // The late rank's input would overwrite what an early peer had put there.
        if fixture.is_last() {
            std::thread::sleep(Duration::from_millis(100));
        }
        let own = vec![10 * round + comm.rank() as u8; 2 * part];
        fixture.stream.memcpy_htod(&own, &mut graph.views_mut())?;
        graph.replay()?;
        let gathered = download(&comm, &graph.buffers().as_view())?;
        let expected = [0, 1].map(|rank| vec![10 * round + rank; part]);
        assert_same(&gathered, &expected.concat());
        fixture.barrier();
    }
    fixture.between_barriers(|| {
        drop(graph);
        Ok(())
    })?;
    fixture.close(comm)
}

/// The world's ranks, with 1 and 2 swapped. That parts two GPUs which share a PCI switch.
fn reordered(size: usize) -> Vec<usize> {
    let mut ranks = Vec::from_iter(0..size);
    ranks.swap(1, 2);
    ranks
}

fn assert_parts_are_in_order(fixture: &Fixture, comm: &Comm) -> Result {
    let (rank, size) = (comm.rank(), comm.size());
    let (own, mut all) = (
        fixture.upload(&terms_of(rank, 4))?,
        fixture.untouched(4 * size)?,
    );
    let (terms, mut part) = (fixture.terms(4 * size)?, fixture.untouched(4)?);
    comm.all_gather(&own, &mut all)?;
    comm.reduce_scatter(&terms, &mut part, Sum)?;
    comm.synchronize()?;
    fixture.assert_holds(
        &all,
        &Vec::from_iter((0..size).flat_map(|rank| terms_of(rank, 4))),
    )?;
    fixture.assert_holds(&part, &fixture.sums(4 * size)[4 * rank..][..4])?;
    let ranks = comm.all_gather_bytes(&[rank as u8])?.concat();
    assert_eq!(ranks, Vec::from_iter(0..size as u8));
    Ok(())
}

fn a_split_may_reorder_gpus(fixture: &Fixture) -> Result {
    let key = reordered(fixture.size())[fixture.rank()];
    let child = fixture.comm.split(Some(0), key)?.ok_or("no child")?;
    assert_parts_are_in_order(fixture, &child)
}

fn an_init_may_reorder_gpus(fixture: &Fixture) -> Result {
    let team = Team::of(
        fixture.world,
        fixture.stream.clone(),
        reordered(fixture.size()),
    );
    assert_parts_are_in_order(fixture, &team.ok_or("no team")?.new_comm(builder())?)
}

fn a_put_from_an_inner_window_is_refused(fixture: &Fixture) -> Result {
    let (comm, (next, _)) = (&*fixture.comm, fixture.neighbours());
    let inner = Tensor::terms(fixture, Allocator::Mapped, 2 * PART)?.part(PART, PART);
    let dst = window(fixture, &[0_i32; PART])?;
    // SAFETY: the memory is never freed, and nothing reads what a put would write.
    let outcome = unsafe {
        (comm.register(inner.address, 4 * PART, MemoryKind::Window))
            .and_then(|_window| comm.put_signal(&inner.raw().typed(), &dst, 0, next))
    };
    assert_fails(outcome, "allocation");
    fixture.assert_usable(comm)
}

/// The crate may refuse them or leave them plain.
fn several_segments_are_not_registered(fixture: &Fixture) -> Result {
    let comm = &*fixture.comm;
    let tensor = Tensor::terms(fixture, Allocator::Mapped, 2 * PART)?;
    nccl_emulator::split_into_segments(tensor.address, (4 * PART).try_into()?);
    // SAFETY: the memory is never freed.
    let _outcome = unsafe { comm.register(tensor.address, 8 * PART, MemoryKind::Registered) };
    for start in [0, PART] {
        comm.all_reduce_in_place(&mut tensor.part(start, PART).raw(), Sum)?;
    }
    tensor.assert_holds(fixture, &fixture.sums(2 * PART))
}

/// The first collective on copy engines comes while only rank 1 holds an older window.
fn windows_may_be_dropped_unevenly(fixture: &Fixture) -> Result {
    let old = window(fixture, &[0_u8])?;
    let mut ranks = window(fixture, &[fixture.rank() as u64; 2])?;
    let _kept = Some(old).filter(|_| fixture.rank() == 1);
    fixture.comm.all_gather_in_place(&mut ranks)?;
    assert_window(fixture, &ranks, &[0, 1])
}

/// Enough small buffers to be packed, and one that is not. None is aligned.
fn a_fused_sum_takes_any_offset(fixture: &Fixture) -> Result {
    let (comm, mut lens) = (&*fixture.comm, vec![6; 40]);
    lens.push(40_000);
    let len = 1 + lens.iter().sum::<usize>();
    let value = |times: usize| move |index: usize| f16::from_f32((index % 7 * times) as f32);
    let all = window(fixture, &Vec::from_iter((0..len).map(value(1))))?;
    let view = all.as_view();
    let (address, _) = view.device_ptr(&fixture.stream);
    let mut next = address + 2;
    let mut tensors = Vec::from_iter(lens.iter().map(|&len| {
        next += 2 * len as u64;
        // SAFETY: they lie apart in the window, which only this stream uses.
        unsafe { RawBuffer::new(next - 2 * len as u64, len, DataType::F16) }
    }));
    fixture.together(comm, || comm.all_reduce_fused(&mut tensors, Sum))?;
    assert_window(
        fixture,
        &all,
        &Vec::from_iter((0..len).map(value(comm.size()))),
    )
}
