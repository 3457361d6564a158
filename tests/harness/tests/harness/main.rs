//! The harness, tested with itself. What must fail runs in a second suite, in a subprocess.

mod declared;

use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use nccl_harness::{
    Outcome, Rank, Result, SIGCONT, SIGKILL, SIGSTOP, Suite, World, example_path, skip,
};

const LONG: Duration = Duration::from_secs(60);

fn main() -> ExitCode {
    if std::env::var_os("INNER_SUITE").is_some() {
        return inner_suite().run();
    }
    let mut suite = Suite::new();
    suite.case("ranks_exchange_bytes", |rank| {
        let own = |rank: usize| vec![rank as u8; rank * 100_000];
        assert_eq!(
            rank.all_gather(own(rank.rank())),
            Vec::from_iter((0..rank.size()).map(own))
        );
        assert_eq!(rank.broadcast(vec![rank.rank() as u8 + 7]), [7]);
        std::fs::write(rank.scratch_dir().join(rank.rank().to_string()), "")?;
        rank.barrier();
        assert_eq!(std::fs::read_dir(rank.scratch_dir())?.count(), rank.size());
        Ok(())
    });
    suite.script("rank_1_never_comes", |rank| {
        rank.note("started");
        if rank.rank() == 1 {
            println!("last words");
            rank.note("asleep");
            std::thread::sleep(LONG * 10);
        }
        assert_eq!(rank.all_gather(vec![1]).concat().len(), rank.size() - 1);
        Ok(())
    });
    for (name, signal) in [("killed", SIGKILL), ("stopped", SIGSTOP)] {
        suite
            .fault(
                format!("a_barrier_leaves_out_a_{name}_rank"),
                move |layout| {
                    let mut world = World::start(layout)?;
                    world.start_case("rank_1_never_comes");
                    world.wait_for_note(0, "started", LONG)?;
                    world.wait_for_note(1, "asleep", LONG)?;
                    assert_eq!(world.outcome(0, Duration::from_millis(50)), Outcome::Hung);
                    world.signal(1, signal);
                    assert_eq!(world.outcome(0, LONG), Outcome::Passed);
                    assert!(world.wait_for_note(0, "never said", LONG).is_err());
                    world.signal(1, SIGCONT);
                    world.signal(1, SIGKILL);
                    let Outcome::Exited { status, stderr } = world.outcome(1, LONG) else {
                        panic!("rank 1 lives")
                    };
                    assert_eq!(status.signal(), Some(SIGKILL));
                    assert!(stderr.contains("last words"));
                    Ok(())
                },
            )
            .on("p3");
    }
    suite.test("cases_share_a_world_until_one_fails", || {
        expect(
            &["count"],
            &[],
            false,
            &[
                "2 passed; 1 failed",
                "rank 1: panicked: at 2",
                "said by rank 1",
            ],
        )?;
        expect(&["count_1"], &[], true, &["1 passed"])
    });
    suite.test("a_hang_is_a_failure", || {
        expect(
            &["hangs"],
            &[],
            false,
            &["not finished after", "still running"],
        )
    });
    suite.test("a_bad_end_fails_the_last_case", || {
        expect(&["ends_badly"], &[], false, &["as the world ended"])
    });
    suite.test("skips_are_reported_and_policed", || {
        expect(
            &["skips"],
            &[],
            true,
            &["SKIPPED p2::skips: no tool", "1 ignored"],
        )?;
        expect(
            &["skips"],
            &[("CI", "true")],
            false,
            &["only a GPU may be absent"],
        )?;
        expect(
            &["skips"],
            &[("NCCL_TEST_REQUIRE_GPU", "1")],
            false,
            &["NCCL_TEST_REQUIRE_GPU"],
        )
    });
    suite
        .test("ci_accepts_a_missing_gpu", || {
            expect(
                &["needs_gpu"],
                &[("CI", "true")],
                true,
                &["SKIPPED needs_gpu: no GPU"],
            )
        })
        .emulator_only("it needs a machine with no GPU");
    declared::register(&mut suite);
    suite.test("a_bad_layout_is_named", || {
        expect(
            &[],
            &[("NCCL_TEST_LAYOUTS", "p2,x3")],
            false,
            &["\"x3\" is not a layout"],
        )
    });
    suite.test("programs_are_found", || {
        assert_eq!(
            example_path("describe-machine")?,
            Path::new(env!("CARGO_BIN_EXE_describe-machine"))
        );
        assert!(example_path("absent").is_err());
        Ok(())
    });
    suite.run()
}

fn expect(arguments: &[&str], env: &[(&str, &str)], passes: bool, texts: &[&str]) -> Result {
    expect_of(&std::env::current_exe()?, arguments, env, passes, texts)
}

fn expect_of(
    program: &Path,
    arguments: &[&str],
    env: &[(&str, &str)],
    passes: bool,
    texts: &[&str],
) -> Result {
    let output = Command::new(program)
        .args(arguments)
        .envs([
            ("INNER_SUITE", "1"),
            ("NCCL_TEST_LAYOUTS", "p2"),
            ("CI", ""),
            ("NCCL_TEST_REQUIRE_GPU", ""),
        ])
        .envs(env.iter().copied())
        .output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert_eq!(output.status.success(), passes, "{text}");
    for wanted in texts {
        assert!(text.contains(wanted), "no {wanted:?} in {text}");
    }
    Ok(())
}

/// Fails on rank 1 when it is the world's second case.
fn count(rank: &mut Rank) -> Result {
    let cases = rank.cached(|_| Ok(Cell::new(0)))?;
    cases.set(cases.get() + 1);
    println!("said by rank {}", rank.rank());
    assert!(rank.rank() != 1 || cases.get() == 1, "at {}", cases.get());
    Ok(())
}

struct ExitOnDrop;

impl Drop for ExitOnDrop {
    fn drop(&mut self) {
        std::process::exit(3);
    }
}

fn inner_suite() -> Suite {
    let mut suite = Suite::new();
    for index in 0..3 {
        suite.case(format!("count_{index}"), count);
    }
    let hang = |_: &mut Rank| loop {
        std::thread::park();
    };
    suite
        .case("hangs", hang)
        .timeout(Duration::from_millis(200));
    suite.case("ends_badly", |rank| {
        rank.cached(|_| Ok(ExitOnDrop)).map(drop)
    });
    suite.case("skips", |_| skip("no tool"));
    suite.test("needs_gpu", || Err("it ran".into())).gpu_only();
    declared::register_inner(&mut suite);
    suite
}
