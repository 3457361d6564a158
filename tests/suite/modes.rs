//! Nonblocking communicators, checking mode and no watchdog change no result.

use nccl::Watchdog;
use nccl_harness::fixture::{Fixture, builder};
use nccl_harness::{Result, Suite, why};

use crate::cases::{case, named_case};
use crate::{ordering, programs, splitting};

pub fn register(suite: &mut Suite) {
    case(suite, nonblocking_by_the_builder).gpu_layouts("p3,t2", why::SLOW);
    case(suite, without_the_watchdog)
        .emulator_only(why::SLOW)
        .on("p2,t4");

    // This variable makes NCCL nonblocking whatever the crate asks for.
    let mut nonblocking = |name: &str, body: fn(&Fixture) -> Result, gpu_layouts| {
        named_case(
            suite,
            format!("modes::nonblocking_by_variable::{name}"),
            body,
        )
        .env("NCCL_COMM_BLOCKING", 0)
        .on("p1,p2,t2,t4")
        .gpu_layouts(gpu_layouts, why::SLOW);
    };
    nonblocking("every_operation", programs::every_operation, "p2,t2");
    nonblocking("side_stream", ordering::on_a_side_stream, "p2,t2");
    nonblocking(
        "per_thread_stream",
        ordering::on_the_per_thread_stream,
        "p2,t2",
    );
    nonblocking(
        "dropped_buffer",
        ordering::a_buffer_dropped_behind_its_group,
        "p2",
    );
    nonblocking("split", splitting::colours_group_and_keys_order, "t2");

    suite
        .fault("modes::checked::random_programs", programs::random_programs)
        .env("NCCL_RS_CHECK", 1)
        .emulator_only(why::SLOW)
        .on("p1,p3,t4");
}

fn nonblocking_by_the_builder(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().blocking(false))?;
    programs::every_operation_on(fixture, &comm)?;
    ordering::assert_ordered(fixture, &comm, &fixture.side)?;
    fixture.close(comm)
}

fn without_the_watchdog(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder().watchdog(Watchdog::Off))?;
    programs::every_operation_on(fixture, &comm)?;
    fixture.close(comm)
}
