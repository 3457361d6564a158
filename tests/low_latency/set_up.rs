//! How the ranks settle on their paths, or all fall back.

use std::time::Duration;

use nccl::AllReducePath::{self, Nccl, OneShot, Ordered, TwoShot};
use nccl::ReduceOp::Sum;
use nccl::{Comm, DataType, MemoryKind, UniqueId};
use nccl_harness::fixture::{Fixture, assert_fails, assert_says, builder, with_fixture};
use nccl_harness::{Options, Result, Suite, why};

use crate::worlds::{assert_path, case, on_one_host};

pub fn register(suite: &mut Suite) {
    let mut add = |name: &str, body: fn(&Fixture) -> Result, layouts| {
        on_one_host(suite.case(format!("set_up::{name}"), with_fixture(body))).on(layouts);
    };
    add("is_off_by_default", is_off_by_default, "t2");
    add(
        "the_ranks_agree_on_the_sizes",
        agree_on_the_sizes,
        "p2,t2,t4",
    );
    add("the_options_must_agree", options_must_agree, "t2");
    add("a_window_gives_peer_addresses", peer_addresses, "t2");
    case(suite, TwoShot, "children_inherit_it", children_inherit_it).on("p3,t4");
    (case(
        suite,
        OneShot,
        "one_thread_drives_all",
        one_thread_drives_all,
    )
    .on("t2"))
    .emulator_only("one thread that launches for every rank is untried on a shared GPU");
    (case(suite, OneShot, "closing_frees_the_inbox", closing_frees).on("t2"))
        .emulator_only(why::FREE_MEMORY);

    falls_back(suite, "alone", "take 2 to 8 ranks, not 1").on("p1");
    on_one_host(falls_back(suite, "without_p2p", "NCCL_P2P_DISABLE is 1"))
        .env("NCCL_P2P_DISABLE", 1)
        .on("t2");
    for (name, level, reason) in [
        (
            "over_a_host_bridge",
            "",
            "linked by PHB, and NCCL_P2P_LEVEL allows only PXB",
        ),
        (
            "beyond_the_level",
            "pix",
            "linked by PHB, and NCCL_P2P_LEVEL allows only PIX",
        ),
    ] {
        on_one_host(falls_back(suite, name, reason))
            .env("NCCL_EMULATOR_NO_NVLINK", 1)
            .env("NCCL_P2P_LEVEL", level)
            .emulator_only(why::INJECTS)
            .on("t4");
    }
    for (name, has_no_nvlink, level) in [("over_nvlink", 0, "NVL"), ("within_the_level", 1, "PHB")]
    {
        case(suite, OneShot, name, |fixture, _| {
            assert_sums(fixture, &fixture.comm)
        })
        .env("NCCL_EMULATOR_NO_NVLINK", has_no_nvlink)
        .env("NCCL_P2P_LEVEL", level)
        .emulator_only(why::INJECTS)
        .on("t4");
    }
    falls_back(suite, "between_hosts", "on several hosts")
        .env("NCCL_HOSTID", "host-{rank}")
        .on("p2");
    for (variable, value, reason) in [
        ("VERSION", "2.28.9", "NCCL 2.28.9 gives no peer addresses"),
        ("PEER_STORES", "unsupported", "no direct access"),
        ("PEER_STORES", "garbled", "differed from NCCL's"),
        ("PEER_STORES", "lost", "did not arrive within 1s"),
    ] {
        falls_back(suite, value, reason)
            .env(&format!("NCCL_EMULATOR_{variable}"), value)
            .emulator_only(why::INJECTS)
            .on("p2");
    }
}

fn assert_sums(fixture: &Fixture, comm: &Comm) -> Result {
    let mut x = fixture.upload(&[1.5_f32; 99])?;
    fixture.together(comm, || comm.all_reduce_in_place(&mut x, Sum))?;
    fixture.assert_holds(&x, &[1.5 * comm.size() as f32; 99])
}

fn falls_back<'s>(suite: &'s mut Suite, name: &str, reason: &'static str) -> &'s mut Options {
    let body = move |fixture: &Fixture| {
        // Lost stores take half of the deadline to notice.
        let seconds = if reason.contains("within 1s") { 2 } else { 15 };
        let options = builder().timeout(Duration::from_secs(seconds));
        let is_reproducible = fixture.size() > 1;
        let comm = fixture.join(options.low_latency(true).reproducible(is_reproducible))?;
        assert_says(comm.all_reduce_paths(), &["at every size, because", reason]);
        let path = if is_reproducible { Ordered } else { Nccl };
        assert_path(&comm, DataType::F32, 99, path);
        assert_sums(fixture, &comm)?;
        fixture.close(comm)
    };
    suite.case(format!("falls_back::{name}"), with_fixture(body))
}

fn is_off_by_default(fixture: &Fixture) -> Result {
    let expected = "sums of f32, f16 and bf16: NCCL at every size, because `low_latency` is off";
    assert_eq!(fixture.comm.all_reduce_paths().to_string(), expected);
    Ok(())
}

/// Which is faster depends on the machine.
fn agree_on_the_sizes(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().low_latency(true))?;
    let paths = comm.all_reduce_paths();
    let all = fixture.all_gather(format!("{paths:?}").into());
    assert!(all.iter().all(|other| *other == all[0]));
    let why_not = paths.why_not.as_deref();
    assert!(
        why_not.is_none_or(|why| why.starts_with("NCCL was faster")),
        "{paths}"
    );
    assert_sums(fixture, &comm)?;
    fixture.close(comm)
}

fn options_must_agree(fixture: &Fixture) -> Result {
    let options = builder().low_latency(true).reproducible(fixture.is_last());
    let outcome = fixture.init(&options, &fixture.share_id(UniqueId::new)?);
    let both = "rank 0: low_latency(true), reproducible(false)\n  rank 1: low_latency(true), reproducible(true)";
    // The first to notice aborts, which the other may hear of before it does.
    let error = outcome.err().ok_or("the ranks joined")?.to_string();
    let errors = fixture.all_gather(error.into()).concat();
    assert_says(String::from_utf8(errors)?, &[both]);
    Ok(())
}

fn children_inherit_it(fixture: &Fixture, path: AllReducePath) -> Result {
    let color = usize::from(fixture.rank() >= 2);
    let child = fixture.between_barriers(|| Ok(fixture.comm.split(Some(color), 0)?))?;
    let child = child.ok_or("no child")?;
    let path = if child.size() > 1 { path } else { Nccl };
    assert_path(&child, DataType::F32, 99, path);
    assert_sums(fixture, &child)?;
    fixture.close(child)
}

fn one_thread_drives_all(fixture: &Fixture, path: AllReducePath) -> Result {
    if fixture.rank() > 0 {
        return Ok(());
    }
    let comms = builder().all_devices()?;
    let upload = |comm: &Comm| comm.stream().clone_htod(&[2_f32; 5]);
    let mut buffers = comms
        .iter()
        .map(upload)
        .collect::<std::result::Result<Vec<_>, _>>()?;
    nccl::group(|group| {
        (comms.iter().zip(&mut buffers))
            .try_for_each(|(comm, x)| group.add(comm, nccl::AllReduce::in_place(x, Sum)))
    })?;
    for (comm, x) in comms.iter().zip(&buffers) {
        assert_path(comm, DataType::F32, 5, path);
        comm.synchronize()?;
        assert_eq!(comm.stream().clone_dtoh(x)?, [2.0 * comms.len() as f32; 5]);
    }
    Ok(())
}

fn closing_frees(fixture: &Fixture, _: AllReducePath) -> Result {
    let free = || fixture.between_barriers(|| Ok(fixture.stream.context().mem_get_info()?.0));
    // Some pinned memory is kept for the next communicator.
    fixture.close(fixture.join(builder())?)?;
    let before = free()?;
    let comm = fixture.join(builder())?;
    assert!((32 << 20..=64 << 20).contains(&(before - free()?)));
    assert_sums(fixture, &comm)?;
    fixture.close(comm)?;
    assert_eq!(free()?, before);
    Ok(())
}

fn peer_addresses(fixture: &Fixture) -> Result {
    let (comm, (next, _)) = (&*fixture.comm, fixture.neighbours());
    let alloc = |kind| fixture.between_barriers(|| Ok(comm.alloc::<u32>(4, kind)?));
    let (plain, mut window) = (alloc(MemoryKind::Plain)?, alloc(MemoryKind::Window)?);
    assert_eq!((plain.window(), plain.peer_address(next)?), (None, None));
    assert!(window.window().is_some());
    assert_fails(window.peer_address(comm.size()), "`rank` is 2");

    let address = window.peer_address(next)?.ok_or("no address")?;
    let (stream, mut seen) = (comm.stream(), [0_u32; 4]);
    stream.memcpy_htod(&[comm.rank() as u32 + 7; 4], &mut window.as_view_mut())?;
    fixture.together(comm, || Ok(()))?;
    // SAFETY: the peer's part is so long, and nothing writes it.
    unsafe {
        nccl::cudarc::driver::result::memcpy_dtoh_async(&mut seen, address, stream.cu_stream())
    }?;
    fixture.together(comm, || Ok(()))?;
    assert_eq!(seen, [next as u32 + 7; 4]);
    Ok(())
}
