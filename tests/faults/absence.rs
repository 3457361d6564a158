//! A rank lives, but does not make the call that the others wait for.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use nccl::{Comm, CommBuilder, Error, ReduceOp, UniqueId};
use nccl_harness::Result;
use nccl_harness::fixture::assert_says;

use crate::logs;
use crate::member::{DEADLINE, Member, cause, is_a_timeout};

/// More than NCCL buffers between two ranks, so that a send cannot finish without its receive.
const LARGE: usize = 64 << 20;

/// The first rank to time out aborts, and the others may hear of that before their own deadline.
fn assert_one_diagnosis(member: &Member, error: Option<&Error>, parts: &[&str]) {
    let timeout = error.filter(|error| matches!(cause(error), Error::Timeout { .. }));
    let texts = member.all_gather(timeout.map_or(Vec::new(), |error| error.to_string().into()));
    let first = texts.iter().find(|text| !text.is_empty());
    assert_says(
        String::from_utf8_lossy(first.expect("no rank timed out")),
        parts,
    );
}

pub fn a_rank_skips_a_call(member: &mut Member) -> Result {
    let folder = member.world.scratch_dir().join("history");
    let comm = member.join_with(Comm::builder().history_dir(&folder))?;
    assert!(logs::has(&["DEBUG nccl::", "is ready on GPU"]));
    let line = line!() + 2;
    let skipped = |member: &mut Member| {
        comm.all_reduce_in_place(&mut member.output, ReduceOp::Max)?;
        comm.synchronize()
    };
    let error = (!member.is_last()).then(|| member.fails(skipped));
    let parts = [
        "timed out after 2s",
        &format!("of {}, GPU ", member.size()),
        &format!("NCCL {}", nccl::version()?),
        "stuck call: #2 all_reduce(32768 x u32, max) at ",
        &format!("{}:{line}", file!()),
        "calls before it:\n    #1 all_reduce(32768 x u32, sum) at ",
        "what to try:",
        &format!("nccl-doctor {}", folder.display()),
    ];
    assert_one_diagnosis(member, error.as_ref(), &parts);
    let Some(error) = error else { return Ok(()) };

    for later in [skipped(member), comm.synchronize(), comm.status()] {
        assert!(matches!(later, Err(Error::Dead { .. })), "{later:?}");
    }
    let why = cause(&comm.status().unwrap_err()).to_string();
    assert!(logs::has(&["ERROR nccl::", &why]), "{error}");

    let name = format!("-rank{}.json", member.rank());
    let mut files = std::fs::read_dir(folder)?.flatten().map(|file| file.path());
    let file = files.find(|path| path.to_string_lossy().ends_with(&name));
    let history: serde_json::Value =
        serde_json::from_slice(&std::fs::read(file.ok_or("no history was written")?)?)?;
    assert_eq!(history["version"], 2);
    assert_eq!(history["reason"], why);
    assert_eq!(history["calls"][1]["file"], file!());
    assert_eq!(history["calls"][1]["line"], line);
    assert!(comm.close().is_err());
    Ok(())
}

/// Only rank 0 has the short deadline.
pub fn a_told_rank_shows_its_own_call(member: &mut Member) -> Result {
    let comm = member.join_unconnected(Comm::builder())?;
    member.step(&comm)?;
    member.barrier();
    if member.rank() == 0 {
        comm.set_timeout(DEADLINE);
    }
    if !member.is_last() {
        let (rank, error) = (member.rank(), member.fails(|member| member.step(&comm)));
        if rank > 0 {
            let own = format!("rank {rank} was in #2 all_reduce(");
            assert_says(error, &["rank 0 aborted", "timed out after 2s", &own]);
        }
    }
    member.barrier();
    Ok(())
}

pub fn our_kernel_names_the_absent_rank(member: &mut Member) -> Result {
    let comm = member.join()?;
    let error = (!member.is_last()).then(|| member.fails(|member| member.step(&comm)));
    let absent = format!("rank {} did not arrive", member.size() - 1);
    assert_one_diagnosis(
        member,
        error.as_ref(),
        &["all_reduce(32768 x f32, sum)", &absent],
    );
    Ok(())
}

/// It panics with a call in flight that the others have not made yet, so a drop that waited for
/// that call would use up its deadline.
pub fn a_rank_panics(member: &mut Member) -> Result {
    let comm = member.join()?;
    if member.is_last() {
        comm.set_timeout(None);
        let start = Instant::now();
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            let comm = comm;
            member.launch(&comm).unwrap();
            panic!("on purpose");
        }));
        assert!(unwound.is_err());
        member.in_time("unwound", start);
        assert!(logs::has(&["dropped during a panic"]));
        member.barrier();
    } else {
        member.barrier();
        // The first step may still get all that it needs.
        member.fails(|member| member.step(&comm).and_then(|()| member.step(&comm)));
    }
    Ok(())
}

pub fn both_send_first_when_connected(member: &mut Member) -> Result {
    let message = member.stream.alloc_zeros::<u8>(LARGE)?;
    let mut answer = member.stream.alloc_zeros::<u8>(LARGE)?;
    let comm = member.join_unconnected(Comm::builder())?;
    let peer = member.rank() ^ 1;
    if member.rank() < 2 {
        comm.send_recv(&member.input, &mut member.output, peer, peer)?;
        comm.synchronize()?;
    }
    member.shorten_deadline(&comm);
    let exchange = |_: &mut Member| {
        comm.send(&message, peer)?;
        comm.recv(&mut answer, peer)?;
        comm.synchronize()
    };
    let error = (member.rank() < 2).then(|| member.fails(exchange));
    assert_one_diagnosis(
        member,
        error.as_ref(),
        &["stuck call: #2 send(", "`send_recv`"],
    );
    Ok(())
}

/// The last rank is absent, and the others never wait.
pub fn a_call_far_ahead_times_out(member: &mut Member) -> Result {
    let comm = member.join()?;
    if !member.is_last() {
        let sum =
            |member: &mut Member| comm.all_reduce_in_place(&mut member.output, nccl::ReduceOp::Sum);
        let error = member.fails(|member| (0..2000).try_for_each(|_| sum(member)));
        assert!(is_a_timeout(&error), "{error}");
    }
    member.barrier();
    Ok(())
}

/// The launch itself waits for a connection.
pub fn both_send_first_when_unconnected(member: &mut Member) -> Result {
    [true, false]
        .into_iter()
        .try_for_each(|blocking| both_send_first(member, blocking))
}

fn both_send_first(member: &mut Member, blocking: bool) -> Result {
    let comm = member.join_unconnected(Comm::builder().blocking(blocking))?;
    member.shorten_deadline(&comm);
    let send = |member: &mut Member| comm.send(&member.input, member.rank() ^ 1);
    let error = (member.rank() < 2).then(|| member.fails(send));
    assert_one_diagnosis(
        member,
        error.as_ref(),
        &["stuck call: #1 send(", "`send_recv`"],
    );
    Ok(())
}

fn never_arrives(member: &mut Member, builder: CommBuilder) -> Result {
    let id = member.share_id(UniqueId::new)?;
    if !member.is_last() {
        let error = member.fails(|member| member.init(&builder.timeout(DEADLINE), &id));
        assert_says(
            error,
            &["timed out after 2s waiting for all", "what to try"],
        );
    }
    Ok(())
}

/// It leaves threads behind, so it comes last in a series.
pub fn a_rank_never_arrives(member: &mut Member) -> Result {
    never_arrives(member, Comm::builder())
}

pub fn a_rank_never_arrives_when_nonblocking(member: &mut Member) -> Result {
    never_arrives(member, Comm::builder().blocking(false))
}
