//! Bad input gives an error with the expected and actual values, launches nothing, and leaves the
//! communicator usable.

use nccl::cudarc::driver::DevicePtr;
use nccl::{DataType, Error, PreMulSum, RawBuffer, RecvFrom, ReduceOp::Sum, SendTo};
use nccl_harness::fixture::{Fixture, UNTOUCHED, assert_fails};
use nccl_harness::{Result, Suite};

use crate::cases::{case, loaded_is_at_least};

pub fn register(suite: &mut Suite) {
    case(suite, an_output_one_element_short_or_long);
    case(suite, an_input_one_element_short_or_long);
    case(suite, a_length_that_does_not_divide).needs_peers();
    case(suite, uneven_counts_that_do_not_fit);
    case(suite, a_size_that_overflows);
    case(suite, a_root_or_peer_out_of_range);
    case(suite, a_missing_root_buffer);
    case(suite, a_message_to_self_without_its_other_half);
    case(suite, raw_buffers_that_are_null_or_of_two_types);
    case(suite, fp8_is_reduced_or_refused_by_version);
    case(suite, the_corrected_call_joins_peers_that_launched);
    case(suite, buffers_with_no_allocation_succeed);
}

pub const PART: usize = 4;

/// The call failed with this whole message, after the operation's name and the rank.
#[track_caller]
pub fn refused<T>(
    fixture: &Fixture,
    outcome: nccl::Result<T>,
    operation: &str,
    problem: &str,
) -> Error {
    assert_fails(
        outcome,
        format!("{operation} on rank {}: {problem}", fixture.rank()),
    )
}

#[track_caller]
fn wrong_length(
    fixture: &Fixture,
    outcome: nccl::Result<()>,
    operation: &str,
    name: &str,
    has: usize,
    needs: usize,
) {
    let problem = format!("`{name}` holds {has} elements but needs {needs}");
    let error = refused(fixture, outcome, operation, &problem);
    assert!(
        matches!(error, Error::Length { actual, expected, .. } if (actual, expected) == (has, needs))
    );
}

/// Each rank names itself as the root here, so that every rank's call is refused.
fn an_output_one_element_short_or_long(fixture: &Fixture) -> Result {
    let (comm, me, whole) = (&fixture.comm, fixture.rank(), PART * fixture.size());
    let (src, mut dst) = (fixture.terms(whole)?, fixture.untouched(whole + 1024)?);
    let (part, counts) = (src.slice(..PART), vec![PART; fixture.size()]);
    for len in [PART - 1, PART + 1] {
        let dst = &mut dst.slice_mut(..len);
        let check =
            |operation, outcome| wrong_length(fixture, outcome, operation, "dst", len, PART);
        check("all_reduce", comm.all_reduce(&part, dst, Sum));
        check("reduce", comm.reduce(&part, Some(dst), Sum, me));
        check(
            "reduce_scatter_uneven",
            comm.reduce_scatter_uneven(&src, dst, &counts, Sum),
        );
    }
    for len in [whole - 1, whole + 1] {
        let dst = &mut dst.slice_mut(..len);
        let check =
            |operation, outcome| wrong_length(fixture, outcome, operation, "dst", len, whole);
        check("all_gather", comm.all_gather(&part, dst));
        check("gather", comm.gather(&part, Some(dst), me));
        check("all_to_all", comm.all_to_all(&src, dst));
        check(
            "all_to_all_uneven",
            comm.all_to_all_uneven(&src, dst, &counts, &counts),
        );
        check(
            "all_gather_uneven",
            comm.all_gather_uneven(&part, dst, &counts),
        );
    }
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(comm)
}

fn an_input_one_element_short_or_long(fixture: &Fixture) -> Result {
    let (comm, me, whole) = (&fixture.comm, fixture.rank(), PART * fixture.size());
    let (src, mut dst) = (fixture.terms(whole + 1)?, fixture.untouched(whole)?);
    let counts = vec![PART; fixture.size()];
    for len in [PART - 1, PART + 1] {
        let src = &src.slice(..len);
        let check =
            |operation, outcome| wrong_length(fixture, outcome, operation, "src", len, PART);
        check(
            "broadcast",
            comm.broadcast_into(Some(src), &mut dst.slice_mut(..PART), me),
        );
        check(
            "all_gather_uneven",
            comm.all_gather_uneven(src, &mut dst, &counts),
        );
    }
    for len in [whole - 1, whole + 1] {
        let src = &src.slice(..len);
        let check =
            |operation, outcome| wrong_length(fixture, outcome, operation, "src", len, whole);
        check(
            "all_to_all_uneven",
            comm.all_to_all_uneven(src, &mut dst, &counts, &counts),
        );
        let part = &mut dst.slice_mut(..PART);
        check("reduce_scatter", comm.reduce_scatter(src, part, Sum));
        check("scatter", comm.scatter(Some(src), part, me));
        check(
            "reduce_scatter_uneven",
            comm.reduce_scatter_uneven(src, part, &counts, Sum),
        );
    }
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(comm)
}

fn a_length_that_does_not_divide(fixture: &Fixture) -> Result {
    let (comm, size) = (&fixture.comm, fixture.size());
    let len = PART * size + 1;
    let (src, mut buf) = (fixture.terms(len)?, fixture.untouched(len)?);
    for (operation, name, outcome) in [
        ("all_to_all", "src", comm.all_to_all(&src, &mut buf)),
        ("all_to_all", "buf", comm.all_to_all_in_place(&mut buf)),
        ("all_gather", "buf", comm.all_gather_in_place(&mut buf)),
        (
            "reduce_scatter",
            "buf",
            comm.reduce_scatter_in_place(&mut buf, Sum),
        ),
        ("gather", "buf", comm.gather_in_place(&mut buf, 0)),
        ("scatter", "buf", comm.scatter_in_place(&mut buf, 0)),
    ] {
        let problem = format!("`{name}` holds {len} elements but needs a multiple of {size}");
        assert!(matches!(
            refused(fixture, outcome, operation, &problem),
            Error::Indivisible { .. }
        ));
    }
    fixture.assert_untouched(&buf)?;
    fixture.assert_usable(comm)
}

fn uneven_counts_that_do_not_fit(fixture: &Fixture) -> Result {
    let (comm, size) = (&fixture.comm, fixture.size());
    let (src, mut dst) = (fixture.terms(size)?, fixture.untouched(size + 1)?);
    let ones = vec![1; size];
    for len in [size - 1, size + 1] {
        let (counts, dst) = (vec![1; len], &mut dst.slice_mut(..size));
        let check =
            |operation, list, outcome| wrong_length(fixture, outcome, operation, list, len, size);
        check(
            "all_gather_uneven",
            "counts",
            comm.all_gather_uneven(&src, dst, &counts),
        );
        check(
            "reduce_scatter_uneven",
            "counts",
            comm.reduce_scatter_uneven(&src, dst, &counts, Sum),
        );
        check(
            "all_to_all_uneven",
            "send_counts",
            comm.all_to_all_uneven(&src, dst, &counts, &ones),
        );
        check(
            "all_to_all_uneven",
            "recv_counts",
            comm.all_to_all_uneven(&src, dst, &ones, &counts),
        );
    }
    let mut two_from_self = ones.clone();
    two_from_self[fixture.rank()] = 2;
    let outcome = comm.all_to_all_uneven(&src, &mut dst, &ones, &two_from_self);
    let problem = "this rank's own entry is 1 in `send_counts` but 2 in `recv_counts`";
    refused(fixture, outcome, "all_to_all_uneven", problem);
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(comm)
}

fn a_size_that_overflows(fixture: &Fixture) -> Result {
    let (comm, size) = (&fixture.comm, fixture.size());
    let (src, mut dst) = (fixture.terms(1)?, fixture.untouched(1)?);
    let check = |operation, bytes: u128, outcome| {
        let problem = format!("{bytes} bytes overflow the limit of {}", isize::MAX);
        assert!(matches!(
            refused(fixture, outcome, operation, &problem),
            Error::Overflow { .. }
        ));
    };

    // With two ranks or more these add up to 1, if the sum wraps.
    let mut counts = vec![0; size];
    counts[0] = 2;
    counts[size - 1] = usize::MAX;
    let bytes = 4 * counts.iter().map(|&count| count as u128).sum::<u128>();
    check(
        "all_gather_uneven",
        bytes,
        comm.all_gather_uneven(&src, &mut dst, &counts),
    );
    check(
        "all_to_all_uneven",
        bytes,
        comm.all_to_all_uneven(&src, &mut dst, &counts, &counts),
    );

    // In bytes this wraps to one element.
    let (len, address) = ((1 << 62) + 1, dst.device_ptr(&fixture.stream).0);
    // SAFETY: each call that is given these is refused.
    let [mut huge, mut small] =
        [len, size].map(|len| unsafe { RawBuffer::new(address, len, DataType::I32) });
    let bytes = 4 * len as u128;
    check(
        "all_reduce",
        bytes,
        comm.all_reduce_in_place(&mut huge, Sum),
    );
    check("send", bytes, comm.send(&huge, 0));
    check(
        "all_gather",
        bytes * size as u128,
        comm.all_gather(&huge, &mut small),
    );
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(comm)
}

fn a_root_or_peer_out_of_range(fixture: &Fixture) -> Result {
    let (comm, size) = (&fixture.comm, fixture.size());
    let (src, mut dst) = (fixture.terms(size)?, fixture.untouched(size)?);
    // As a C `int` the second is 0, and the third -1.
    for bad in [size, 1 << 32, usize::MAX] {
        for (operation, name, outcome) in [
            ("broadcast", "root", comm.broadcast(&mut dst, bad)),
            (
                "broadcast",
                "root",
                comm.broadcast_into(Some(&src), &mut dst, bad),
            ),
            (
                "broadcast",
                "root",
                comm.broadcast(&mut dst.slice_mut(..0), bad),
            ),
            (
                "reduce",
                "root",
                comm.reduce(&src, Some(&mut dst), Sum, bad),
            ),
            ("reduce", "root", comm.reduce_in_place(&mut dst, Sum, bad)),
            (
                "gather",
                "root",
                comm.gather(&src.slice(..1), Some(&mut dst), bad),
            ),
            ("gather", "root", comm.gather_in_place(&mut dst, bad)),
            (
                "scatter",
                "root",
                comm.scatter(Some(&src), &mut dst.slice_mut(..1), bad),
            ),
            ("scatter", "root", comm.scatter_in_place(&mut dst, bad)),
            ("send", "peer", comm.send(&src, bad)),
            ("recv", "peer", comm.recv(&mut dst, bad)),
            ("send_recv", "to", comm.send_recv(&src, &mut dst, bad, 0)),
            ("send_recv", "from", comm.send_recv(&src, &mut dst, 0, bad)),
            (
                "broadcast_bytes",
                "root",
                comm.broadcast_bytes(b"x", bad).map(drop),
            ),
        ] {
            let problem = format!("`{name}` is {bad} but must be below {size}");
            assert!(matches!(
                refused(fixture, outcome, operation, &problem),
                Error::RankOutOfRange { .. }
            ));
        }
    }
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(comm)
}

fn a_missing_root_buffer(fixture: &Fixture) -> Result {
    let (comm, me) = (&fixture.comm, fixture.rank());
    let (src, mut dst) = (fixture.terms(PART)?, fixture.untouched(PART)?);
    for (operation, name, outcome) in [
        ("broadcast", "src", comm.broadcast_into(None, &mut dst, me)),
        ("scatter", "src", comm.scatter(None, &mut dst, me)),
        ("reduce", "dst", comm.reduce(&src, None, Sum, me)),
        ("gather", "dst", comm.gather(&src, None, me)),
    ] {
        let problem = format!("`{name}` is `None` but this rank is the root");
        assert!(matches!(
            refused(fixture, outcome, operation, &problem),
            Error::MissingRootBuffer { .. }
        ));
    }
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(comm)
}

fn a_message_to_self_without_its_other_half(fixture: &Fixture) -> Result {
    let (comm, me) = (&fixture.comm, fixture.rank());
    let (src, mut dst) = (fixture.terms(4)?, fixture.untouched(3)?);
    assert_fails(
        comm.send(&src, me),
        "messages of [16] bytes but receives []",
    );
    assert_fails(
        comm.recv(&mut dst, me),
        "messages of [] bytes but receives [12]",
    );
    assert_fails(
        comm.send_recv(&src, &mut dst, me, me),
        "of [16] bytes but receives [12]",
    );
    let unequal = nccl::group(|g| {
        g.add(comm, SendTo::new(&src, me))?;
        g.add(comm, RecvFrom::new(&mut dst, me))
    });
    assert_fails(unequal, "of [16] bytes but receives [12]");
    fixture.assert_untouched(&dst)?;
    fixture.assert_usable(comm)
}

fn raw_buffers_that_are_null_or_of_two_types(fixture: &Fixture) -> Result {
    let (comm, memory) = (&fixture.comm, fixture.untouched(2 * PART)?);
    let address = memory.device_ptr(&fixture.stream).0;
    // SAFETY: each call that is given one of these is refused.
    let raw = |address, data_type| unsafe { RawBuffer::new(address, PART, data_type) };
    let (src, mut dst) = (
        raw(address, DataType::F16),
        raw(address + 16, DataType::F32),
    );
    let problem = "`src` is of type f16 but the call is of type f32";
    refused(
        fixture,
        comm.all_reduce(&src, &mut dst, Sum),
        "all_reduce",
        problem,
    );
    let problem = "`op` is of type f64 but the call is of type f32";
    refused(
        fixture,
        comm.all_reduce_in_place(&mut dst, PreMulSum(0.5_f64)),
        "all_reduce",
        problem,
    );
    let outcome = comm.all_reduce(&raw(0, DataType::F32), &mut dst, Sum);
    refused(fixture, outcome, "all_reduce", "`src` is a null pointer");
    let outcome = comm.all_reduce_in_place(&mut raw(address + 2, DataType::F32), Sum);
    refused(
        fixture,
        outcome,
        "all_reduce",
        &format!("`dst` is at {:#x}, but f32 needs", address + 2),
    );
    fixture.assert_untouched(&memory)?;
    fixture.assert_usable(comm)
}

pub fn fp8_is_reduced_or_refused_by_version(fixture: &Fixture) -> Result {
    let fp8 = |value: usize| [float8::F8E4M3::from_f32(value as f32); 16];
    let mut buffer = fixture.upload(&fp8(1))?;
    let outcome = fixture.comm.all_reduce_in_place(&mut buffer, Sum);
    if loaded_is_at_least(24, 3) {
        outcome?;
        if fixture.size() == 1 {
            let scaled = fixture
                .comm
                .all_reduce_in_place(&mut buffer, nccl::PreMulSum(fp8(2)[0]));
            assert_fails(scaled, "`PreMulSum` of fp8 on one rank");
        }
        return fixture.assert_holds(&buffer, &fp8(fixture.size()));
    }
    let loaded = nccl::version()?;
    assert_fails(
        outcome,
        format!("reducing fp8 needs NCCL 2.24.3, but {loaded} is loaded"),
    );
    fixture.assert_holds(&buffer, &fp8(1))?;
    fixture.assert_usable(&fixture.comm)
}

fn the_corrected_call_joins_peers_that_launched(fixture: &Fixture) -> Result {
    let (src, mut dst) = (fixture.terms(1024)?, fixture.untouched(1025)?);
    if fixture.rank() == 0 {
        let outcome = fixture.comm.all_reduce(&src, &mut dst.slice_mut(..4), Sum);
        wrong_length(fixture, outcome, "all_reduce", "dst", 4, 1024);
    }
    fixture
        .comm
        .all_reduce(&src, &mut dst.slice_mut(..1024), Sum)?;
    fixture.assert_holds(&dst, &[fixture.sums(1024), vec![UNTOUCHED]].concat())
}

fn buffers_with_no_allocation_succeed(fixture: &Fixture) -> Result {
    let (comm, size, (next, previous)) = (&fixture.comm, fixture.size(), fixture.neighbours());
    let (src, mut dst) = fixture
        .between_barriers(|| Ok((fixture.stream.null::<f32>()?, fixture.stream.null::<f32>()?)))?;
    let none = vec![0; size];
    comm.all_reduce(&src, &mut dst, Sum)?;
    comm.broadcast(&mut dst, 0)?;
    comm.all_gather(&src, &mut dst)?;
    comm.all_to_all_in_place(&mut dst)?;
    comm.all_to_all_uneven(&src, &mut dst, &none, &none)?;
    comm.reduce_scatter_uneven(&src, &mut dst, &none, PreMulSum(2.0))?;
    comm.send_recv(&src, &mut dst, next, previous)?;
    fixture.assert_usable(comm)
}
