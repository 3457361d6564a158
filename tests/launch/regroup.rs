//! Survivors meeting again.

use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use nccl::cudarc::driver::CudaContext;
use nccl::launch::{FileRendezvous, LaunchError, TcpRendezvous};
use nccl::{Comm, UniqueId};
use nccl_harness::{Layout, Outcome, Rank, Result, SIGKILL, Suite, World, why};

use crate::endpoint::{LONG_DEADLINE, free_address, launch_error};
use crate::rank_program::count_ranks;

type Script = fn(&mut Rank, &Regrouping) -> Result;

pub fn register(suite: &mut Suite) {
    let scripts: [(&str, Script); 6] = [
        (
            "a_rank_that_is_left_out_gets_an_error",
            a_rank_that_is_left_out_gets_an_error,
        ),
        ("a_late_group_fails", a_late_group_fails),
        (
            "of_two_groups_at_once_one_wins",
            of_two_groups_at_once_one_wins,
        ),
        (
            "lists_that_differ_can_be_corrected",
            lists_that_differ_can_be_corrected,
        ),
        ("a_bad_list_aborts_nothing", a_bad_list_aborts_nothing),
        ("a_successor_can_regroup_too", a_successor_can_regroup_too),
    ];
    for kind in ["tcp", "file"] {
        for (name, script) in scripts {
            let body = move |rank: &mut Rank| {
                let ranks = Regrouping::join(rank, kind)?;
                script(rank, &ranks)
            };
            suite
                .case(format!("regroup::{kind}::{name}"), body)
                .on("p3")
                .emulator_only(why::SLOW);
        }
        let script = format!("outlive_rank_0::{kind}");
        suite.script(&script, move |rank| outlive_rank_0(rank, kind));
        suite
            .fault(
                format!("regroup::{kind}::rank_0_is_killed"),
                move |layout| kill_rank_0(layout, &script),
            )
            .on("p2,p3");
    }
    suite
        .case(
            "regroup::tcp::a_port_that_a_connection_holds_is_named",
            a_port_that_a_connection_holds_is_named,
        )
        .on("p1")
        .emulator_only(why::HOST_ONLY);
}

/// A communicator of the whole world, and where its survivors meet.
struct Regrouping {
    comm: Comm,
    tcp: Option<TcpRendezvous>,
    folder: FileRendezvous,
}

impl Regrouping {
    fn join(rank: &Rank, kind: &str) -> Result<Self> {
        let address = String::from_utf8(rank.broadcast(free_address().into_bytes()))?;
        let folder = FileRendezvous::new(rank.scratch_dir());
        let stream = CudaContext::new(rank.device())?.default_stream();
        let builder = Comm::builder().timeout(Duration::from_secs(8));
        let comm = builder.meet(stream, &folder, rank.rank(), rank.size())?;
        count_ranks(&comm)?;
        rank.barrier();
        Ok(Self {
            comm,
            tcp: (kind == "tcp")
                .then(|| TcpRendezvous::new(&address))
                .transpose()?,
            folder,
        })
    }

    fn regroup(&self, members: &[usize]) -> nccl::Result<Comm> {
        self.regroup_other(&self.comm, members)
    }

    fn regroup_other(&self, comm: &Comm, members: &[usize]) -> nccl::Result<Comm> {
        match &self.tcp {
            Some(tcp) => comm.regroup(members, tcp),
            None => comm.regroup(members, &self.folder),
        }
    }
}

fn outlive_rank_0(rank: &mut Rank, kind: &str) -> Result {
    let ranks = Regrouping::join(rank, kind)?;
    rank.note("joined");
    if rank.rank() == 0 {
        std::thread::sleep(Duration::MAX);
    }
    // This returns once rank 0 is dead.
    rank.barrier();
    let start = Instant::now();
    let comm = ranks.regroup(&Vec::from_iter((1..rank.size()).rev()))?;
    println!("rank {} regrouped in {:.2?}", rank.rank(), start.elapsed());
    assert_eq!(
        (comm.rank(), comm.size()),
        (rank.rank() - 1, rank.size() - 1)
    );
    assert!(ranks.comm.barrier().is_err());
    count_ranks(&comm)
}

fn kill_rank_0(layout: Layout, script: &str) -> Result {
    let size = layout.ranks;
    let mut world = World::start(layout)?;
    world.start_case(script);
    (0..size).try_for_each(|rank| world.wait_for_note(rank, "joined", LONG_DEADLINE * 2))?;
    world.signal(0, SIGKILL);
    for rank in 1..size {
        assert_eq!(world.outcome(rank, LONG_DEADLINE), Outcome::Passed);
    }
    Ok(())
}

/// Rank 0 takes all ranks for alive. It comes first, so over TCP it holds the port.
fn a_rank_that_is_left_out_gets_an_error(rank: &mut Rank, ranks: &Regrouping) -> Result {
    if rank.rank() == 0 {
        let error = launch_error(ranks.regroup(&[0, 1, 2]));
        assert!(
            matches!(
                error,
                LaunchError::LeftOut { rank: 0, .. } | LaunchError::MembersDiffer { .. }
            ),
            "{error}"
        );
        rank.barrier();
        assert!(matches!(
            launch_error(ranks.regroup(&[0, 1, 2])),
            LaunchError::LeftOut { rank: 0, .. }
        ));
        assert!(matches!(
            launch_error(ranks.regroup(&[1, 2])),
            LaunchError::LeftOut { rank: 0, .. }
        ));
        return Ok(());
    }
    std::thread::sleep(Duration::from_millis(200));
    count_ranks(&ranks.regroup(&[1, 2])?)?;
    rank.barrier();
    Ok(())
}

fn a_late_group_fails(rank: &mut Rank, ranks: &Regrouping) -> Result {
    if rank.rank() == 2 {
        count_ranks(&ranks.regroup(&[2])?)?;
    }
    rank.barrier();
    match (
        rank.rank(),
        launch_error(ranks.regroup(if rank.rank() == 2 { &[2] } else { &[0, 1] })),
    ) {
        (0 | 1, LaunchError::LeftOut { .. }) | (2, LaunchError::AlreadyRegrouped { .. }) => Ok(()),
        (_, error) => Err(error.into()),
    }
}

fn of_two_groups_at_once_one_wins(rank: &mut Rank, ranks: &Regrouping) -> Result {
    let outcome = ranks.regroup(if rank.rank() == 1 { &[1] } else { &[0, 2] });
    let won = rank.all_gather(vec![outcome.is_ok().into()]).concat();
    assert!(won == [1, 0, 1] || won == [0, 1, 0], "{won:?}");
    outcome.map_or(Ok(()), |comm| count_ranks(&comm))
}

fn lists_that_differ_can_be_corrected(rank: &mut Rank, ranks: &Regrouping) -> Result {
    if rank.rank() < 2 {
        let error = launch_error(ranks.regroup(if rank.rank() == 0 {
            &[0, 1]
        } else {
            &[0, 1, 2]
        }));
        assert!(
            matches!(error, LaunchError::MembersDiffer { rank: other, .. } if other == 1 - rank.rank()),
            "{error}"
        );
    }
    rank.barrier();
    count_ranks(&ranks.regroup(&[0, 1, 2])?)
}

fn a_bad_list_aborts_nothing(_: &mut Rank, ranks: &Regrouping) -> Result {
    for (members, expected) in [
        (&[][..], "is empty"),
        (&[0, 1, 0], "rank 0 twice"),
        (&[0, 3], "must be below 3"),
    ] {
        let message = ranks
            .regroup(members)
            .err()
            .ok_or("a bad list was taken")?
            .to_string();
        assert!(message.contains(expected), "{message}");
    }
    count_ranks(&ranks.comm)
}

fn a_successor_can_regroup_too(rank: &mut Rank, ranks: &Regrouping) -> Result {
    let second = ranks.regroup(&[0, 1, 2])?;
    count_ranks(&second)?;
    rank.barrier();
    if rank.rank() != 1 {
        let third = ranks.regroup_other(&second, &[0, 2])?;
        assert_eq!(third.rank(), rank.rank() / 2);
        count_ranks(&third)?;
    }
    Ok(())
}

fn a_port_that_a_connection_holds_is_named(rank: &mut Rank) -> Result {
    let server = TcpListener::bind("127.0.0.1:0")?;
    let connection = TcpStream::connect(server.local_addr()?)?;
    let held = TcpRendezvous::new(&connection.local_addr()?.to_string())?;
    let stream = CudaContext::new(rank.device())?.default_stream();
    let comm =
        Comm::builder()
            .timeout(Duration::from_secs(2))
            .init(stream, &UniqueId::new()?, 0, 1)?;
    let message = launch_error(comm.regroup(&[0], &held)).to_string();
    assert!(message.contains("the port is taken"), "{message}");
    count_ranks(&comm.regroup(&[0], &TcpRendezvous::new(&free_address())?)?)
}
