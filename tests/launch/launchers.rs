//! The same jobs under each real launcher.

use std::path::Path;
use std::process::Command;

use nccl_harness::{Result, Suite, example_path, skip, why};

use crate::job::{Job, command, is_installed};
use crate::rank_program::FLAG;

#[derive(Clone)]
struct Launcher {
    /// Followed by the number of ranks and the program.
    words: Vec<String>,
    /// What `nccl::launch::Launcher` must show, if that is known.
    family: &'static str,
    /// What a timeout must say about rank 2.
    absentee: &'static str,
}

type Check = fn(&Launcher) -> Result;

pub fn register(suite: &mut Suite) {
    let words = |line: &str| line.split_whitespace().map(str::to_owned).collect();
    if let Ok(line) = std::env::var("NCCL_TEST_LAUNCHER") {
        return register_one(
            suite,
            "custom",
            &Launcher {
                words: words(&line),
                family: "",
                absentee: "did not come",
            },
        );
    }
    // A plain `mpirun` may be MPICH's.
    let banner = Command::new("mpirun").arg("--version").output();
    let mpirun = match banner {
        Ok(banner) if String::from_utf8_lossy(&banner.stdout).contains("(Open") => "mpirun",
        _ => "mpirun.openmpi",
    };
    let open_mpi = Launcher {
        words: words(&format!(
            "{mpirun} --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo -n"
        )),
        family: "Open MPI",
        absentee: "PMIx server, but rank 2 did not come",
    };
    let mpich = Launcher {
        words: words("mpiexec.hydra -iface lo -n"),
        family: "Hydra",
        absentee: "PMI socket, but some rank did not come",
    };
    register_one(suite, "open_mpi", &open_mpi);
    register_one(suite, "mpich", &mpich);
    for (name, launcher) in [("open_mpi", open_mpi.clone()), ("mpich", mpich.clone())] {
        let test = move || another_release_is_refused(&launcher);
        suite
            .test(format!("{name}::another_release_is_refused"), test)
            .emulator_only(why::OTHER_MACHINE);
    }
    let launcher = open_mpi.clone();
    let children = move || launcher.all_finish(2, "each_has_a_child");
    suite
        .test("open_mpi::children_may_form_a_named_job", children)
        .emulator_only(why::OTHER_MACHINE);
    let launcher = open_mpi.clone();
    let joins = move || launcher.all_finish(2, "spawn_each");
    suite
        .test("open_mpi::spawning_joins_the_launcher", joins)
        .emulator_only(why::OTHER_MACHINE);
    let nested = move || mpich.all_finish(2, "rank_0_runs_mpiexec");
    suite
        .test("mpich::a_rank_may_run_mpiexec", nested)
        .emulator_only(why::OTHER_MACHINE);
    suite
        .test("open_mpi::without_libpmix", move || {
            without_libpmix(&open_mpi)
        })
        .emulator_only(why::OTHER_MACHINE);
}

fn register_one(suite: &mut Suite, name: &str, launcher: &Launcher) {
    let checks: [(&str, Check); 12] = [
        ("all_reduce", |launcher| example(launcher, "all_reduce")),
        ("broadcast", |launcher| example(launcher, "broadcast")),
        ("ring", |launcher| example(launcher, "ring")),
        ("several_calls_in_one_job", |launcher| {
            launcher.all_finish(3, "three_communicators")
        }),
        ("several_ranks_in_each_process", |launcher| {
            launcher.all_finish(2, "two_ranks_each")
        }),
        ("a_rank_may_finish_first", |launcher| {
            launcher.all_finish(3, "one_leaves_early")
        }),
        ("every_rank_hears_of_differences", |launcher| {
            launcher.all_finish(3, "one_has_other_variables")?;
            launcher.all_finish(33, "one_has_other_variables")
        }),
        ("a_rank_may_compare_nothing", |launcher| {
            launcher.all_finish(3, "one_compares_nothing")?;
            launcher.all_finish(3, "rank_0_compares_nothing")
        }),
        ("a_child_cannot_take_the_rank", |launcher| {
            launcher.all_finish(2, "one_has_a_child")
        }),
        ("two_jobs_at_once", two_jobs_at_once),
        ("a_failing_rank_fails_the_job", |launcher| {
            launcher
                .run_program(3, "one_fails")?
                .failure("the last rank gives up")
        }),
        ("a_rank_never_comes", |launcher| {
            launcher
                .run_program(3, "one_never_comes")?
                .failure(launcher.absentee)
        }),
    ];
    for (check_name, check) in checks {
        let launcher = launcher.clone();
        suite
            .test(format!("{name}::{check_name}"), move || check(&launcher))
            .emulator_only(why::OTHER_MACHINE);
    }
}

impl Launcher {
    fn command(&self, ranks: usize, program: &Path) -> Result<Command> {
        let [launcher, options @ ..] = &self.words[..] else {
            return Err("NCCL_TEST_LAUNCHER is blank".into());
        };
        if !is_installed(launcher) {
            return skip(format!("{launcher} is not installed"));
        }
        let mut command = command(launcher);
        command.args(options).arg(ranks.to_string()).arg(program);
        Ok(command)
    }

    fn run_program(&self, ranks: usize, program: &str) -> Result<Job> {
        Job::start(
            self.command(ranks, &std::env::current_exe()?)?
                .args([FLAG, program]),
        )
    }

    fn all_finish(&self, ranks: usize, program: &str) -> Result {
        self.expect_done(ranks, self.run_program(ranks, program)?)
    }

    fn expect_done(&self, ranks: usize, job: Job) -> Result {
        let output = job.success()?;
        for rank in 0..ranks {
            assert!(
                output.contains(&format!(
                    "rank {rank} of {ranks} is done under {}",
                    self.family
                )),
                "{output}"
            );
        }
        Ok(())
    }
}

fn example(launcher: &Launcher, name: &str) -> Result {
    for ranks in [2, 4] {
        let output = Job::start(&mut launcher.command(ranks, &example_path(name)?)?)?.success()?;
        assert!(
            (0..ranks).all(|rank| output.contains(&format!("rank {rank} of {ranks}: "))),
            "{output}"
        );
    }
    Ok(())
}

fn two_jobs_at_once(launcher: &Launcher) -> Result {
    let jobs = [
        launcher.run_program(2, "three_communicators")?,
        launcher.run_program(2, "three_communicators")?,
    ];
    jobs.into_iter()
        .try_for_each(|job| launcher.expect_done(2, job))
}

fn another_release_is_refused(launcher: &Launcher) -> Result {
    crate::other_release::peer()?;
    for (other, program) in [
        (0, "rank_0_has_another_release"),
        (1, "one_has_another_release"),
    ] {
        let refusal = format!("rank {other} came with another release");
        launcher.run_program(3, program)?.failure(&refusal)?;
    }
    Ok(())
}

fn without_libpmix(launcher: &Launcher) -> Result {
    let mut command = launcher.command(2, &std::env::current_exe()?)?;
    command
        .args([FLAG, "three_communicators"])
        .env("NCCL_RS_PMIX_LIBRARY", "/nowhere/libpmix.so.2");
    launcher.expect_done(2, Job::start(&mut command)?)?;
    Job::start(command.env("NCCL_RS_RENDEZVOUS", "pmix"))?.failure("/nowhere/libpmix.so.2")
}
