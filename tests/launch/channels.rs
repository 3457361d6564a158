//! What every rendezvous with a host promises.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::thread::{sleep, spawn};
use std::time::Duration;

use nccl::launch::{FileRendezvous, LaunchError, Meeting, Rendezvous};
use nccl_harness::{Suite, why};

use crate::endpoint::{Attempt, Endpoint, LONG_DEADLINE, agreed, failure, fake_id, start_rank};

/// Time enough for a thread that has started to reach the host.
const SETTLE: Duration = Duration::from_millis(300);
const SHORT: Duration = Duration::from_secs(1);

type Check = fn(Endpoint);

pub fn register(suite: &mut Suite) {
    let everywhere: [(&str, Check); 10] = [
        ("ranks_come_in_any_order", ranks_come_in_any_order),
        ("each_call_has_its_own_id", each_call_has_its_own_id),
        (
            "every_rank_hears_who_is_missing",
            every_rank_hears_who_is_missing,
        ),
        ("a_missing_rank_0_is_named", a_missing_rank_0_is_named),
        (
            "a_huge_world_times_out_like_any",
            a_huge_world_times_out_like_any,
        ),
        (
            "a_rank_that_gave_up_can_return",
            a_rank_that_gave_up_can_return,
        ),
        ("a_duplicate_rank_is_an_error", |endpoint| {
            duplicate(endpoint, 1)
        }),
        ("a_duplicate_rank_0_is_an_error", |endpoint| {
            duplicate(endpoint, 0)
        }),
        (
            "another_world_size_is_an_error",
            another_world_size_is_an_error,
        ),
        (
            "no_one_waits_for_an_id_that_failed",
            no_one_waits_for_an_id_that_failed,
        ),
    ];
    let mut add = |kind: &'static str, name: &str, check: Check| {
        let test = suite.test(format!("{kind}::{name}"), move || {
            check(Endpoint::new(kind));
            Ok(())
        });
        test.emulator_only(why::HOST_ONLY);
    };
    for kind in Endpoint::KINDS {
        everywhere
            .iter()
            .for_each(|&(name, check)| add(kind, name, check));
    }
    add(
        "file",
        "two_jobs_share_the_endpoint",
        two_jobs_share_the_endpoint,
    );
    add(
        "torch",
        "two_jobs_share_the_endpoint",
        two_jobs_share_the_endpoint,
    );
    add(
        "file",
        "files_are_private_and_removed",
        files_are_private_and_removed,
    );
    add(
        "file",
        "new_parents_are_as_open_as_their_own",
        new_parents_are_as_open_as_their_own,
    );
    add(
        "file",
        "a_folder_that_others_can_open_is_refused",
        a_folder_that_others_can_open_is_refused,
    );
}

#[track_caller]
fn missing(attempt: Attempt) -> Vec<usize> {
    match failure(attempt) {
        LaunchError::Timeout { missing, .. } => missing.lowest().to_vec(),
        other => panic!("{other}"),
    }
}

fn ranks_come_in_any_order(endpoint: Endpoint) {
    let job = endpoint.job("");
    for order in [[0, 1, 2], [2, 0, 1], [2, 1, 0]] {
        agreed(order.map(|rank| {
            sleep(Duration::from_millis(30));
            start_rank(&job, rank, 3, LONG_DEADLINE)
        }));
    }
}

fn each_call_has_its_own_id(endpoint: Endpoint) {
    let ranks = [0, 1, 2, 3].map(|rank| {
        let job = endpoint.job("");
        let share = move |_| {
            job.share(
                &Meeting::new(rank, 4, Some(LONG_DEADLINE)).unwrap(),
                &fake_id,
            )
            .unwrap()
        };
        spawn(|| (0..50).map(share).collect::<Vec<_>>())
    });
    let ids = ranks.map(|rank| rank.join().unwrap());
    assert!(ids.iter().all(|theirs| *theirs == ids[0]));
    assert!(ids[0].windows(2).all(|pair| pair[0] != pair[1]));
}

/// Rank 1 gives up before rank 0 does, and rank 3 after.
fn every_rank_hears_who_is_missing(endpoint: Endpoint) {
    let job = endpoint.job("");
    for attempt in [(0, SHORT * 2), (1, SHORT), (3, LONG_DEADLINE)]
        .map(|(rank, timeout)| start_rank(&job, rank, 5, timeout))
    {
        let message = failure(attempt).to_string();
        assert!(message.contains("ranks 2, 4 did not come"), "{message}");
    }
}

fn a_missing_rank_0_is_named(endpoint: Endpoint) {
    assert_eq!(missing(start_rank(&endpoint.job(""), 1, 2, SETTLE)), [0]);
}

fn a_huge_world_times_out_like_any(endpoint: Endpoint) {
    let message = failure(start_rank(&endpoint.job(""), 0, 1 << 20, SETTLE)).to_string();
    assert!(message.contains("30, 31 and 1048544 more"), "{message}");
    assert!(Meeting::new(0, 1 << 31, None).is_err() && Meeting::new(2, 2, None).is_err());
}

fn a_rank_that_gave_up_can_return(endpoint: Endpoint) {
    let job = endpoint.job("");
    let host = start_rank(&job, 0, 3, LONG_DEADLINE);
    assert_eq!(missing(start_rank(&job, 1, 3, SHORT)), [2]);
    agreed([
        host,
        start_rank(&job, 1, 3, LONG_DEADLINE),
        start_rank(&job, 2, 3, LONG_DEADLINE),
    ]);
}

fn duplicate(endpoint: Endpoint, twin: usize) {
    let job = endpoint.job("");
    let early = [0, 1].map(|rank| start_rank(&job, rank, 3, LONG_DEADLINE));
    sleep(SETTLE);
    let late = start_rank(&job, twin, 3, LONG_DEADLINE);
    for attempt in early.into_iter().chain([late]) {
        let error = failure(attempt);
        assert!(
            matches!(error, LaunchError::DuplicateRank { rank, .. } if rank == twin),
            "{error}"
        );
    }
}

fn another_world_size_is_an_error(endpoint: Endpoint) {
    let job = endpoint.job("");
    for attempt in [
        start_rank(&job, 0, 2, LONG_DEADLINE),
        start_rank(&job, 3, 4, LONG_DEADLINE),
    ] {
        let error = failure(attempt);
        assert!(
            matches!(
                error,
                LaunchError::SizeMismatch {
                    rank: 3,
                    expected: 2,
                    actual: 4,
                    ..
                }
            ),
            "{error}"
        );
    }
}

fn no_one_waits_for_an_id_that_failed(endpoint: Endpoint) {
    let job = endpoint.job("");
    let client = start_rank(&job, 1, 2, LONG_DEADLINE);
    let host = job.share(&Meeting::new(0, 2, None).unwrap(), &|| {
        Err(LaunchError::custom("no network").into())
    });
    assert_eq!(host.unwrap_err().to_string(), "no network");
    assert!(matches!(failure(client), LaunchError::NoId { rank: 0, .. }));
}

fn two_jobs_share_the_endpoint(endpoint: Endpoint) {
    let (a, b) = (endpoint.job("a"), endpoint.job("b/../\n"));
    let early = [
        start_rank(&a, 0, 2, LONG_DEADLINE),
        start_rank(&b, 1, 2, LONG_DEADLINE),
    ];
    sleep(SETTLE);
    let [a0, b1] = early;
    assert_ne!(
        agreed([a0, start_rank(&a, 1, 2, LONG_DEADLINE)]),
        agreed([b1, start_rank(&b, 0, 2, LONG_DEADLINE)])
    );
}

fn entries(folder: impl AsRef<std::path::Path>) -> Vec<std::path::PathBuf> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

fn files_are_private_and_removed(endpoint: Endpoint) {
    let job = endpoint.job("");
    let host = start_rank(&job, 0, 2, LONG_DEADLINE);
    sleep(SETTLE);
    let [folder] = &entries(endpoint.name())[..] else {
        panic!("expected one subfolder")
    };
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(folder.clone()), 0o700);
    assert_eq!(
        entries(folder).into_iter().map(mode).collect::<Vec<_>>(),
        [0o600]
    );
    agreed([host, start_rank(&job, 1, 2, LONG_DEADLINE)]);
    assert!(entries(folder).is_empty());
}

fn a_folder_that_others_can_open_is_refused(endpoint: Endpoint) {
    let job = endpoint.job("");
    agreed([0, 1].map(|rank| start_rank(&job, rank, 2, LONG_DEADLINE)));
    fs::set_permissions(
        &entries(endpoint.name())[0],
        fs::Permissions::from_mode(0o777),
    )
    .unwrap();
    assert!(
        failure(start_rank(&job, 1, 2, LONG_DEADLINE))
            .to_string()
            .contains("not a folder private to this user")
    );
}

fn new_parents_are_as_open_as_their_own(endpoint: Endpoint) {
    for (name, mode) in [("scratch", 0o1777), ("team", 0o3770), ("home", 0o700)] {
        let existing = std::path::Path::new(&endpoint.name()).join(name);
        fs::create_dir(&existing).unwrap();
        fs::set_permissions(&existing, fs::Permissions::from_mode(mode)).unwrap();
        FileRendezvous::new(existing.join("a/b"))
            .share(&Meeting::new(0, 1, None).unwrap(), &fake_id)
            .unwrap();
        for made in ["a", "a/b"] {
            let found = fs::metadata(existing.join(made)).unwrap().permissions();
            assert_eq!(found.mode() & 0o7777, mode, "{name}/{made}");
        }
    }
}
