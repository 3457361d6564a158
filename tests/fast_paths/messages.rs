//! Checking mode for sends, receives and uneven counts.

use nccl::{Comm, Error, Graph, MemoryKind};
use nccl_harness::fixture::{Fixture, assert_says, builder, download, terms_of, with_fixture};
use nccl_harness::{Result, Suite};

use crate::Body;
use crate::staging::{PART, filled};

pub fn register(suite: &mut Suite) {
    let cases: [(_, Body); 6] = [
        ("matching_ones_arrive_with_no_host_wait", matching),
        ("a_short_receive_fails_the_next_wait", short_receive),
        ("a_replayed_one_is_compared", replayed),
        ("zero_copy_at_one_end_is_found", one_sided_zero_copy),
        ("more_than_fit_at_first_are_compared", many),
        ("uneven_counts_name_the_pair", uneven),
    ];
    for (name, body) in cases {
        (suite.case(format!("messages::{name}"), with_fixture(body))).on("p2,t2");
    }
}

/// Rank 1's wait must report `parts`. It then aborts, which rank 0 may or may not hear of.
fn assert_receiver_reports(fixture: &Fixture, comm: &Comm, parts: &[&str]) {
    let outcome = comm.synchronize();
    if comm.rank() == 1 {
        let Err(error @ Error::Mismatch { .. }) = outcome else {
            panic!("the wait gave {outcome:?}");
        };
        assert_says(error, parts);
        assert!(matches!(comm.status(), Err(Error::Dead { .. })));
    }
    fixture.barrier();
    comm.abort_handle().abort();
    fixture.barrier();
}

/// Rank 0 has returned from its send and its receive before rank 1 makes either.
fn matching(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().check(true))?;
    let peer = 1 - comm.rank();
    for len in [0, 3, 9 * PART + 1] {
        let src = filled(fixture, &comm, len, MemoryKind::Registered)?;
        let mut dst = filled(fixture, &comm, len, MemoryKind::Plain)?;
        // NCCL may connect anew for another size, and that does wait.
        fixture.together(&comm, || comm.send_recv(&src, &mut dst, peer, peer))?;
        if len > 0 {
            comm.stream().memset_zeros(&mut dst.as_view_mut())?;
        }
        if comm.rank() == 0 {
            comm.send(&src, 1)?;
            comm.recv(&mut dst, 1)?;
            fixture.barrier();
        } else {
            fixture.barrier();
            comm.recv(&mut dst, 0)?;
            comm.send(&src, 0)?;
        }
        comm.synchronize()?;
        assert!(len == 0 || download(&comm, &dst.as_view())? == terms_of(peer, len));
        fixture.barrier();
    }
    fixture.close(comm)
}

fn short_receive(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().check(true))?;
    let mut buffer = fixture.terms(4096 >> comm.rank())?;
    match comm.rank() {
        0 => comm.send(&buffer, 1)?,
        _ => comm.recv(&mut buffer, 0)?,
    }
    let expected = format!("rank 1: recv(2048 x i32, from 0) at {}", file!());
    assert_receiver_reports(
        fixture,
        &comm,
        &["rank 0: send(4096 x i32, to 1)", &expected],
    );
    Ok(())
}

/// The first replay meets the right message, and the second a short one.
fn replayed(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().check(true))?;
    let src = fixture.terms(8)?;
    let (mut dst, peer) = (fixture.untouched(8)?, 1 - comm.rank());
    // Recording a first message would wait for the peer to connect.
    fixture.together(&comm, || comm.send_recv(&src, &mut dst, peer, peer))?;
    let mut graph = Graph::new(&comm, dst);
    fixture.together(&comm, || match comm.rank() {
        0 => Ok(()),
        _ => graph.record(|recorder, mut dst| recorder.recv(&mut dst, 0)),
    })?;
    let mut exchange = |len| match comm.rank() {
        0 => comm.send(&src.slice(..len), 1),
        _ => graph.replay(),
    };
    fixture.together(&comm, || exchange(8))?;
    exchange(7)?;
    assert_receiver_reports(fixture, &comm, &["send(7 x i32", "recv(8 x i32"]);
    Ok(())
}

fn one_sided_zero_copy(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().check(true))?;
    let mut buffer = filled(fixture, &comm, PART, MemoryKind::Registered)?;
    match comm.rank() {
        0 => comm.zero_copy().send(&buffer, 1)?,
        _ => comm.recv(&mut buffer, 0)?,
    }
    if buffer.kind() == MemoryKind::Plain {
        // This NCCL has no registered memory, so the two ends do the same.
        return fixture.together(&comm, || Ok(()));
    }
    assert_receiver_reports(
        fixture,
        &comm,
        &["to 1) in registered memory, with zero copies"],
    );
    Ok(())
}

/// Only the very last of one group's messages is short.
fn many(fixture: &Fixture) -> Result {
    const MESSAGES: usize = 2100;
    let comm = fixture.join(builder().check(true))?;
    let src = fixture.terms(2)?;
    let mut dst = comm.alloc_bucket::<i32>(&[2; MESSAGES], MemoryKind::Plain)?;
    fixture.barrier();
    nccl::group(|g| match comm.rank() {
        0 => (1..=MESSAGES)
            .try_for_each(|n| g.add(&comm, nccl::SendTo::new(src.slice(n / MESSAGES..), 1))),
        _ => (dst.tensors_mut().into_iter())
            .try_for_each(|view| g.add(&comm, nccl::RecvFrom::new(view, 0))),
    })?;
    assert_receiver_reports(
        fixture,
        &comm,
        &["send(1 x i32", "recv(2 x i32", "message 2100"],
    );
    Ok(())
}

fn uneven(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().check(true))?;
    let (sent, received) = [([1, 5], [1, 2]), ([2, 1], [3, 1])][comm.rank()];
    let src = fixture.terms(6)?;
    let mut dst = fixture.untouched(4)?;
    let (src, mut dst) = (
        src.slice(..sent.iter().sum::<usize>()),
        dst.slice_mut(..received.iter().sum::<usize>()),
    );
    let error = (comm.all_to_all_uneven(&src, &mut dst, &sent, &received)).unwrap_err();
    assert_says(
        error,
        &["rank 0 sends 5 elements to rank 1, which expects 3"],
    );
    fixture.assert_usable(&comm)?;
    fixture.close(comm)
}
