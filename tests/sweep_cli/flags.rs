//! What the flags mean, and which are refused.

use nccl_harness::{Result, Suite};

use crate::sweep::Sweep;

pub fn register(suite: &mut Suite) {
    suite.test("bad_flags_are_refused", bad_flags_are_refused);
    suite.test("cargo_test_measures_nothing", cargo_test_measures_nothing);
    for (name, test) in [
        (
            "sizes_as_people_type_them",
            sizes_as_people_type_them as fn() -> Result,
        ),
        ("steps", steps),
        ("long_names", long_names),
        ("counts_follow_nccl_tests", counts_follow_nccl_tests),
        ("each_flag_adds_its_calls", each_flag_adds_its_calls),
        ("sizes_fit_the_memory", sizes_fit_the_memory),
        (
            "connections_come_out_of_the_memory",
            connections_come_out_of_the_memory,
        ),
        ("no_gpu_gives_no_figure", no_gpu_gives_no_figure),
    ] {
        suite.test(name, test).emulator_only(crate::FEW_ON_A_GPU);
    }
}

fn bad_flags_are_refused() -> Result {
    for (flags, why) in [
        ("-b 8x", "such as 8, 64k"),
        ("-b -8", "such as 8, 64k"),
        ("-b 1.5", "such as 8, 64k"),
        ("-b 1,024", "such as 8, 64k"),
        ("-b nan", "such as 8, 64k"),
        ("-e 8é", "such as 8, 64k"),
        ("-e 1e30", "the largest size"),
        (
            "-b 2M -e 1M",
            "-b (2 MiB) must not be larger than -e (1 MiB)",
        ),
        ("-i 0", "at least 1 byte"),
        ("-e 1T -i 1", "more than 100000 sizes"),
        ("-f 0", "--stepfactor"),
        ("-n 0", "--iters"),
        ("-m 0", "--agg_iters"),
        ("-T -1", "write seconds"),
        ("-T soon", "write seconds"),
        ("-C 2", "--report_cputime"),
        ("-p 2", "--parallel_init"),
        ("-N 0 -J /dev/null", "never ends"),
        ("-t 0", "--nthreads"),
        ("-a 4", "0, 1, 2, 3"),
        ("-z 4", "0, 1, 2, 3"),
        ("-R 3", "plain, registered, window"),
        ("-o xor", "sum, prod"),
        ("-d int16", "int8, uint8"),
        ("-r first", "a rank, or all"),
        ("-t 1 -r 1", "the last rank is 0"),
        ("-g 1000", "need a thread each"),
        ("-z 1 -G 1", "Drop -z or -G"),
        ("-c 0 --corrupt", "-c 0 turns off"),
        ("all_reduc", "all_reduce, all_gather"),
        ("-J /dev/null/x.json", "cannot write /dev/null/x.json"),
        ("-J /dev/null --svg /dev/null", "the same file"),
    ] {
        Sweep::new(flags)?.refuses(why)?;
    }
    Ok(())
}

fn cargo_test_measures_nothing() -> Result {
    let sweep = Sweep::under("", "some_filter --nocapture")?;
    let printed = sweep
        .env("CARGO_PKG_NAME", env!("CARGO_PKG_NAME"))
        .succeeds()?;
    assert_eq!(printed.expect_stderr("cargo bench").out, "");
    Ok(())
}

fn sizes_as_people_type_them() -> Result {
    for (text, bytes) in [
        ("8", "8"),
        ("8B", "8"),
        ("1_000", "1000"),
        ("1e3", "1000"),
        ("64k", "65536"),
        ("64KB", "65536"),
        (" 64 KiB ", "65536"),
        ("1.5m", "1572864"),
        ("1Mi", "1048576"),
        (".001G", "1073741"),
    ] {
        let sweep = Sweep::new("sendrecv -t 1 -d int8 -n 1 -c 0")?;
        let printed = sweep.arg("-b").arg(text).arg("-e").arg(text).succeeds()?;
        assert_eq!(printed.columns(&[0]), bytes, "{text}");
    }
    Ok(())
}

fn steps() -> Result {
    for (flags, sizes) in [
        ("-e 40", "8, 16, 32"),
        ("-e 4", "4"),
        ("-b 8 -e 200 -f 5", "8, 40, 200"),
        ("-b 8 -e 30 -i 10", "8, 18, 28"),
        ("-b 8 -e 30 -i 10 -f 1", "8, 18, 28"),
        ("-b 8 -e 30 -i 10 -f 3", "8, 24"),
        ("-b 1M -e 3M", "1048576, 2097152, 3145728"),
        ("-b 0 -e 2 -f 2", "0, 1, 2"),
        ("-e 1G -e 16", "8, 16"),
    ] {
        let printed = Sweep::new(&format!("broadcast -d int8 -n 1 {flags}"))?.succeeds()?;
        assert_eq!(printed.columns(&[0]), sizes, "{flags}");
    }
    Ok(())
}

fn long_names() -> Result {
    let printed = Sweep::new(
        "reduce_perf --nthreads 1 --ngpus 2 --minbytes 16 --maxbytes=32 --stepbytes 16 \
         --stepfactor 1 --iters 3 --warmup_iters 4 --agg_iters 5 --check 6 --cudagraph 7 \
         --op MAX --datatype bf16 --root 1 --average 3 --blocking 0 --local_register 1 \
         --output_file /dev/null",
    )?
    .succeeds()?;
    printed
        .expect_stdout("nThread 1 nGpus 2 minBytes 16 maxBytes 32 step: 16(bytes) warmup iters: 4 ")
        .expect_stdout("iters: 3 agg iters: 5 validation: 6 graph: 7")
        .expect_stdout("# reduce in registered memory");
    assert_eq!(
        printed.columns(&[1, 2, 3, 4]),
        "8 bfloat16 max 1, 16 bfloat16 max 1"
    );
    Ok(())
}

fn counts_follow_nccl_tests() -> Result {
    let printed = Sweep::new("-b 1001 -e 1001 -n 1")?.gpus(3).succeeds()?;
    assert_eq!(
        printed.columns(&[0, 1, 3, 4]),
        "1000 250 sum -1, 960 80 none -1, 960 80 sum -1, 1000 250 none 0, 1000 250 sum 0, \
         960 80 none -1, 960 80 none 0, 960 80 none 0, 1000 250 none -1"
    );
    Ok(())
}

/// The emulator counts the calls, by failing all after a given number.
fn each_flag_adds_its_calls() -> Result {
    // The warm-up of each size; then out of place and in place: one untimed, the timed, the checked.
    for (flags, calls) in [
        ("-e 8", 1 + 2 * (1 + 20 + 1)),
        ("-e 8 -w 3 -n 5 -m 4 -c 2", 3 + 2 * (1 + 5 * 4 + 2)),
        ("-e 8 -w 0 -n 5 -c 0 -G 9", 2 * (1 + 5)),
        ("-e 64 -f 8 -n 1", 4 + 2 * 2 * (1 + 1 + 1)),
    ] {
        let allowing = |calls: usize| -> Result<_> {
            let sweep = Sweep::new(&format!("broadcast -t 1 {flags}"))?;
            Ok(sweep.env("NCCL_EMULATOR_FAIL", format!("ncclBroadcast=3@{calls}")))
        };
        allowing(calls)?.succeeds()?;
        allowing(calls - 1)?
            .ends_with(1)?
            .expect_stderr("ncclBroadcast");
    }
    Ok(())
}

fn sizes_fit_the_memory() -> Result {
    let printed = Sweep::new("broadcast -b 1k -e 1T -f 1048576 -w 0 -n 1")?
        .gpus(1)
        .succeeds()?;
    printed
        .expect_stdout("Ending early: the free GPU memory")
        .has_right_rows(1);
    Sweep::new("-b 2G")?.refuses("Lower -b or -m")
}

/// The connections take more than the half of a small GPU that is kept free.
fn connections_come_out_of_the_memory() -> Result {
    for (flags, rows) in [
        ("alltoall", 1),
        ("sendrecv", 1),
        ("scatter", 1),
        ("gather -r all", 2),
    ] {
        let sweep = Sweep::new(&format!("{flags} -b 1k -e 1T -f 1048576 -w 0 -n 1"))?;
        let printed = sweep.env("NCCL_EMULATOR_CONNECTIONS_MIB", 896).succeeds()?;
        printed.expect_stdout("Ending early").has_right_rows(rows);
    }
    Ok(())
}

fn no_gpu_gives_no_figure() -> Result {
    for (sweep, status) in [
        (Sweep::under("", "--bench")?, 0),
        (Sweep::under("", "--bench -e 1M")?, 1),
        (Sweep::new("")?.gpus(0), 1),
    ] {
        assert_eq!(
            sweep
                .ends_with(status)?
                .expect_stderr("There is no GPU")
                .out,
            ""
        );
    }
    Ok(())
}
