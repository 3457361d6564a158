//! A race's report leads to the lines that made its calls and its streams.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use nccl::{Comm, UniqueId};
use nccl_harness::{Result, Suite, why};

use crate::violations::report_of;

pub fn register(suite: &mut Suite) {
    for (name, blocking) in [("a_race", true), ("a_race_of_a_nonblocking_call", false)] {
        suite.script(name, move |_| race(blocking));
        (suite.test(format!("finds_the_lines_of_{name}"), move || check(name)))
            .emulator_only(why::TESTS_THE_EMULATOR);
    }
}

fn race(blocking: bool) -> Result {
    nccl_emulator::model("clear", |launch| {
        let x = launch.output::<f32>(0, 4);
        move || x.write(&[0.0; 4])
    });
    let context = CudaContext::new(0)?;
    unsafe { context.disable_event_tracking() };
    let clear = (context.load_module(Ptx::from_src(""))?).load_function("clear")?;
    let first = context.new_stream()?; // first stream
    let second = context.new_stream()?; // second stream
    let (mut x, builder) = (
        first.alloc_zeros::<f32>(4)?,
        Comm::builder().blocking(blocking),
    );
    let comm = builder.init(first, &UniqueId::new()?, 0, 1)?;
    let (y, grid) = (
        comm.stream().alloc_zeros::<f32>(4)?,
        LaunchConfig::for_num_elems(4),
    );
    comm.send_recv(&y, &mut x, 0, 0)?; // first call
    unsafe { second.launch_builder(&clear).arg(&mut x).launch(grid) }?; // second call
    Ok(())
}

fn check(script: &str) -> Result {
    let report = report_of(script)?;
    let mut lines = report.lines();
    for (start, mark) in [
        ("  the later: clear at ", "second call"),
        ("    on stream ", "second stream"),
        ("  the earlier: ncclRecv at ", "first call"),
        ("    on stream ", "first stream"),
    ] {
        let index = (include_str!("reports.rs").lines()).position(|line| line.ends_with(mark));
        let place = format!("/reports.rs:{}", 1 + index.ok_or(mark)?);
        let line = lines.find(|line| line.starts_with(start));
        assert!(
            line.is_some_and(|line| line.ends_with(&place)),
            "{place} in {report}"
        );
    }
    Ok(())
}
