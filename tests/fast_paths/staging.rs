//! Calls whose buffers are of different kinds of memory.

use nccl::cudarc::driver::CudaViewMut;
use nccl::{Comm, CommBuffer, CtaPolicy, Graph, MemoryKind, Version};
use nccl_harness::fixture::{
    Fixture, assert_fails, assert_same, builder, download, terms_of, with_fixture,
};
use nccl_harness::{Result, Suite, why};

use crate::Body;
use crate::memory::KINDS;

/// Each rank's part, just above the 16 KiB up to which NCCL ignores registration.
pub const PART: usize = 4100;

pub fn register(suite: &mut Suite) {
    let cases: [(_, Body); 3] = [
        ("a_message_joins_any_kinds", messages),
        ("a_collective_takes_any_kinds", |fixture| {
            collectives(fixture, &fixture.comm)
        }),
        ("copy_engines_gather_and_scatter", copy_engines),
    ];
    for (name, body) in cases {
        (suite.case(format!("staging::{name}"), with_fixture(body))).on("p2,t2");
        for version in ["2.24.3", "2.28.3"] {
            (suite.case(format!("staging::{name}_on_{version}"), with_fixture(body)))
                .env("NCCL_EMULATOR_VERSION", version)
                .emulator_only(why::OTHER_RELEASE)
                .on("t2");
        }
    }
    let by_variable = |fixture: &Fixture| collectives(fixture, &fixture.comm);
    (suite.case(
        "staging::copy_engines_by_variable",
        with_fixture(by_variable),
    ))
    .env("NCCL_CTA_POLICY", 2)
    .on("t2");
    (suite.case("staging::zero_copy", with_fixture(zero_copy))).on("p2,t2");
    let name = "staging::a_refused_group_is_not_compared";
    (suite.case(name, with_fixture(refused_group)))
        .needs_nccl(nccl::Version::new(2, 19, 1))
        .on("p2");
    (suite.case(
        "staging::a_rank_may_send_nothing",
        with_fixture(nothing_sent),
    ))
    .on("p2,t2");
}

/// A buffer that holds this rank's terms.
pub fn filled(
    fixture: &Fixture,
    comm: &Comm,
    len: usize,
    kind: MemoryKind,
) -> Result<CommBuffer<i32>> {
    fixture.between_barriers(|| {
        let mut buffer = comm.alloc(len, kind)?;
        if len > 0 {
            (comm.stream()).memcpy_htod(&terms_of(comm.rank(), len), &mut buffer.as_view_mut())?;
        }
        comm.synchronize()?;
        Ok(buffer)
    })
}

type View<'a> = CudaViewMut<'a, i32>;

/// Makes `call` on two buffers of a part for each rank, eagerly and then in a graph. `dst` must
/// start with `expected`.
fn assert_gives(
    fixture: &Fixture,
    comm: &Comm,
    kinds: (MemoryKind, MemoryKind),
    expected: &[i32],
    call: impl Fn(&Comm, View<'_>, View<'_>) -> nccl::Result<()>,
) -> Result {
    let len = PART * comm.size();
    let buffers = (
        filled(fixture, comm, len, kinds.0)?,
        filled(fixture, comm, len, kinds.1)?,
    );
    let mut graph = Graph::new(comm, buffers);
    for is_replayed in [false, true] {
        (comm.stream()).memcpy_htod(&terms_of(comm.rank(), len), &mut graph.views_mut().1)?;
        fixture.together(comm, || {
            if is_replayed {
                graph.record(|recorder, (src, dst)| call(recorder, src, dst))?;
                fixture.barrier();
                return graph.replay();
            }
            let (src, dst) = graph.views_mut();
            call(comm, src, dst)
        })?;
        let actual = download(comm, &graph.buffers().1.as_view())?;
        assert_same(&actual[..expected.len()], expected);
    }
    fixture.between_barriers(move || {
        drop(graph);
        Ok(())
    })
}

/// Of the input and the output.
const MIXES: [(MemoryKind, MemoryKind); 4] = [
    (MemoryKind::Plain, MemoryKind::Window),
    (MemoryKind::Registered, MemoryKind::Plain),
    (MemoryKind::Window, MemoryKind::Registered),
    (MemoryKind::Window, MemoryKind::Window),
];

fn messages(fixture: &Fixture) -> Result {
    let (next, previous) = fixture.neighbours();
    let expected = terms_of(previous, PART * fixture.size());
    MIXES.into_iter().try_for_each(|kinds| {
        assert_gives(
            fixture,
            &fixture.comm,
            kinds,
            &expected,
            |comm, src, mut dst| comm.send_recv(&src, &mut dst, next, previous),
        )
    })
}

fn collectives(fixture: &Fixture, comm: &Comm) -> Result {
    let (rank, size) = (comm.rank(), comm.size());
    let (root, counts) = (size - 1, vec![PART; size]);
    let part = |of, index: usize| terms_of(of, PART * size)[index * PART..][..PART].to_vec();
    let from_each = |index| Vec::from_iter((0..size).flat_map(|of| part(of, index)));
    let gathered = if rank == root {
        from_each(0)
    } else {
        Vec::new()
    };
    let mut scattered = terms_of(rank, PART * size);
    scattered[rank * PART..][..PART].copy_from_slice(&part(root, rank));
    for kinds in MIXES {
        assert_gives(
            fixture,
            comm,
            kinds,
            &from_each(rank),
            |comm, src, mut dst| comm.all_to_all(&src, &mut dst),
        )?;
        assert_gives(
            fixture,
            comm,
            kinds,
            &from_each(rank),
            |comm, src, mut dst| comm.all_to_all_uneven(&src, &mut dst, &counts, &counts),
        )?;
        // Each part is one element short, and that one must keep its value.
        let (short, starts) = (
            vec![PART - 1; size],
            Vec::from_iter((0..size).map(|r| r * PART)),
        );
        let (mut with_gaps, before) = (from_each(rank), terms_of(rank, PART * size));
        for gap in starts.iter().map(|start| start + PART - 1) {
            with_gaps[gap] = before[gap];
        }
        assert_gives(fixture, comm, kinds, &with_gaps, |comm, src, mut dst| {
            comm.all_to_all_uneven_at(&src, &mut dst, &short, &starts, &short, &starts)
        })?;
        assert_gives(fixture, comm, kinds, &gathered, |comm, src, mut dst| {
            comm.gather(&src.slice(..PART), Some(&mut dst), root)
        })?;
        assert_gives(
            fixture,
            comm,
            kinds,
            &part(root, rank),
            |comm, src, mut dst| comm.scatter(Some(&src), &mut dst.slice_mut(..PART), root),
        )?;
        assert_gives(fixture, comm, kinds, &from_each(0), |comm, src, mut dst| {
            comm.all_gather_uneven(&src.slice(..PART), &mut dst, &counts)
        })?;
        assert_gives(
            fixture,
            comm,
            kinds,
            &terms_of(root, PART * size),
            |comm, src, mut dst| comm.broadcast_into(Some(&src), &mut dst, root),
        )?;
    }
    for kinds in KINDS.map(|kind| (MemoryKind::Plain, kind)) {
        assert_gives(
            fixture,
            comm,
            kinds,
            &from_each(rank),
            |comm, _, mut buffer| comm.all_to_all_in_place(&mut buffer),
        )?;
        let own_parts = Vec::from_iter((0..size).flat_map(|of| part(of, of)));
        assert_gives(fixture, comm, kinds, &own_parts, |comm, _, mut buffer| {
            comm.all_gather_uneven_in_place(&mut buffer, &counts)
        })?;
        assert_gives(fixture, comm, kinds, &scattered, |comm, _, mut buffer| {
            comm.scatter_in_place(&mut buffer, root)
        })?;
    }
    Ok(())
}

fn copy_engines(fixture: &Fixture) -> Result {
    let options = match nccl::version()? >= Version::new(2, 28, 3) {
        true => builder().cta_policy(CtaPolicy::Zero),
        false => builder(),
    };
    let comm = fixture.join(options)?;
    collectives(fixture, &comm)?;
    fixture.close(comm)
}

fn zero_copy(fixture: &Fixture) -> Result {
    let (comm, (next, previous)) = (fixture.comm.zero_copy(), fixture.neighbours());
    let expected = terms_of(previous, PART * fixture.size());
    // Ranks on several hosts may get no window.
    let window =
        fixture.between_barriers(|| Ok(comm.alloc::<u8>(1, MemoryKind::Window)?.kind()))?;
    let kinds = match window {
        MemoryKind::Window => (MemoryKind::Registered, window),
        _ => (MemoryKind::Registered, MemoryKind::Registered),
    };
    assert_gives(fixture, &comm, kinds, &expected, |comm, src, mut dst| {
        comm.send_recv(&src, &mut dst, next, previous)
    })?;

    let src = filled(fixture, &comm, PART, MemoryKind::Registered)?;
    let mut dst = filled(fixture, &comm, PART, MemoryKind::Registered)?;
    // A staged call would need this allocation.
    let failure =
        (fixture.world.is_emulated()).then(|| nccl_emulator::fail_once("cuMemAllocAsync", 2, 0));
    fixture.together(&comm, || comm.send_recv(&src, &mut dst, next, previous))?;
    assert!(!failure.is_some_and(|failure| failure.has_happened()));
    if src.kind() == MemoryKind::Registered {
        let mut plain = fixture.untouched(PART)?;
        let refused = comm.send_recv(&src, &mut plain, next, previous);
        assert_fails(refused, "needs registered or window memory");
    }
    fixture.assert_usable(&comm)
}

/// The peers would launch what they had compared, and this rank would not.
fn refused_group(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().check(true))?;
    let registered = filled(fixture, &comm, PART, MemoryKind::Registered)?;
    let (mut sum, plain) = (fixture.terms(4)?, fixture.terms(PART)?);
    if fixture.rank() == 0 {
        let side = comm.on(&comm.stream().fork()?).zero_copy();
        let refused = nccl::group(|group| {
            group.add(
                &comm,
                nccl::AllReduce::in_place(&mut sum, nccl::ReduceOp::Sum),
            )?;
            group.add(&side, nccl::SendTo::new(&plain, 1))
        });
        assert_fails(refused, "needs registered or window memory");
    }
    fixture.assert_usable(&comm)?;
    drop(registered);
    fixture.close(comm)
}

/// Rank 0's input is empty, and it must still receive as the others send.
fn nothing_sent(fixture: &Fixture) -> Result {
    let (comm, kind) = (&*fixture.comm, MemoryKind::Registered);
    let sent = if comm.rank() == 0 { 0 } else { PART };
    let src = filled(fixture, comm, 2 * sent, kind)?;
    let mut dst = filled(fixture, comm, PART, kind)?;
    fixture.together(comm, || {
        comm.all_to_all_uneven(&src, &mut dst, &[sent; 2], &[0, PART])
    })?;
    let expected = &terms_of(1, 2 * PART)[comm.rank() * PART..][..PART];
    assert_same(&download(comm, &dst.as_view())?, expected);
    fixture.barrier();
    Ok(())
}
