//! What each rank sees when another fails.
//!
//! A *scenario* is one fault, written from the ranks' side. Starting a world takes seconds on a
//! GPU, so each test is a series of scenarios in one world, with spare processes to replace those
//! that die.

mod aborting;
mod absence;
mod blocked;
mod checking;
mod completion;
mod cycles;
mod death;
mod dropping;
mod healthy;
mod leaving;
mod logs;
mod member;
mod recovery;
mod series;
mod watchdog;

use nccl_harness::{Suite, why};

use series::Placement::{Hosts, OneHost, Threads};
use series::{Series, scenarios};

fn main() -> std::process::ExitCode {
    let mut suite = Suite::new();
    suite.jobs(if member::cancels_slowly() { 3 } else { 6 });
    // The longest come first.
    cycles::register(&mut suite);

    for (name, placement, kills) in [
        ("random_kills_a", OneHost, 5),
        ("random_kills_b", Hosts, 9),
        ("random_kills_c", Hosts, 8),
        ("random_kills_d", Hosts, 8),
    ] {
        let mut scenarios = scenarios![death::at_a_random_moment].repeat(kills - 1);
        scenarios.extend(scenarios![death::at_a_random_moment_of_start_up]);
        Series::new(name, placement, scenarios)
            .spares(kills - 1)
            .register(&mut suite);
    }

    let scenarios = scenarios![
        healthy::workers_wait_for_a_request,
        healthy::all_are_stopped_and_resumed,
    ];
    Series::new("healthy", Hosts, scenarios).register(&mut suite);
    let scenarios = scenarios![
        healthy::a_forked_child_touches_nothing,
        healthy::an_idle_rank_can_end,
        absence::a_told_rank_shows_its_own_call,
        leaving::a_rank_that_leaves_is_named,
        leaving::a_rank_that_is_done_may_leave,
        healthy::an_idle_launch_ends_after_an_abort,
    ];
    Series::new("healthy", OneHost, scenarios).register(&mut suite);
    let scenarios = scenarios![
        healthy::all_are_stopped_and_resumed,
        leaving::a_rank_that_leaves_is_named,
        leaving::before_the_first_call,
    ];
    Series::new("healthy", Threads, scenarios).register(&mut suite);

    let scenarios = scenarios![healthy::a_profiled_rank_hears_of_an_abort];
    Series::new("profiled", OneHost, scenarios).register(&mut suite);

    for placement in [Hosts, Threads] {
        let scenarios = scenarios![
            absence::a_rank_skips_a_call,
            absence::a_rank_panics,
            absence::both_send_first_when_connected,
            absence::both_send_first_when_unconnected,
            absence::a_call_far_ahead_times_out,
            absence::a_rank_never_arrives,
        ];
        Series::new("absence", placement, scenarios).register(&mut suite);
    }

    let scenarios = scenarios![
        watchdog::a_busy_stream_does_not_time_out,
        watchdog::report_and_off_let_the_program_go_on,
        watchdog::abort_releases_a_plain_wait,
        watchdog::a_plain_wait_ends_the_process,
        watchdog::a_blocked_launch_ends_the_process,
    ];
    Series::new("watchdog", Hosts, scenarios)
        .spares(2)
        .register(&mut suite);

    let scenarios = scenarios![
        dropping::in_different_orders,
        aborting::reaches_the_neighbours_at_once,
        death::mid_call,
        death::stopped,
        dropping::with_a_peer_gone,
    ];
    Series::new("death", OneHost, scenarios)
        .spares(2)
        .register(&mut suite);

    let scenarios = scenarios![
        death::between_calls,
        death::mid_call,
        death::stopped,
        dropping::with_a_peer_gone,
        death::in_init,
    ];
    Series::new("death", Hosts, scenarios)
        .spares(4)
        .register(&mut suite);

    let scenarios = scenarios![
        checking::ranks_that_differ_launch_nothing,
        dropping::straight_after_a_launch,
        completion::is_polled_awaited_dropped_and_forgotten,
        completion::an_await_times_out,
        completion::a_thousand_are_all_woken,
        watchdog::a_capture_is_not_disturbed,
        aborting::races_with_calls_and_drop,
    ];
    Series::new("use", Hosts, scenarios).register(&mut suite);

    let scenarios = scenarios![
        checking::ranks_that_differ_launch_nothing,
        dropping::straight_after_a_launch,
        dropping::in_different_orders,
        aborting::reaches_the_neighbours_at_once,
        aborting::races_with_calls_and_drop,
        watchdog::a_plain_wait_ends_the_process,
    ];
    Series::new("use", Threads, scenarios).register(&mut suite);

    let scenarios = scenarios![
        healthy::a_job_runs_with_a_bad_history_folder,
        dropping::close_under_a_live_graph,
        watchdog::no_deadline_means_no_exit,
        absence::a_rank_never_arrives_when_nonblocking,
        watchdog::a_blocked_launch_ends_the_process,
    ];
    Series::new("rare", Threads, scenarios)
        .emulator_only(why::SLOW)
        .register(&mut suite);

    let mut scenarios = scenarios![
        blocked::an_abort_releases_a_second_fused_call,
        blocked::a_first_call_that_waits_times_out,
    ];
    Series::new("blocked", Threads, scenarios.clone())
        .emulator_only("a blocked launch can hold up the other threads that share a GPU")
        .register(&mut suite);
    scenarios.extend(scenarios![
        blocked::a_wait_times_out_behind_a_full_queue,
        blocked::a_wait_times_out_behind_a_full_queue_without_the_watchdog,
    ]);
    Series::new("blocked", Hosts, scenarios)
        .spares(2)
        .register(&mut suite);

    // On a GPU it is a race, so it is repeated with different timing.
    let scenarios = scenarios![aborting::exit_keeps_its_status_during_an_abort].repeat(3);
    Series::new("exiting", Threads, scenarios)
        .env("NCCL_EMULATOR_ABORT_MS", "500")
        .register(&mut suite);

    let scenarios = scenarios![aborting::exit_ends_before_a_late_abort];
    Series::new("exiting_early", Threads, scenarios)
        .env("NCCL_EMULATOR_EXIT_WAITS", "1")
        .register(&mut suite);

    let changes = scenarios![
        recovery::shrink_and_grow,
        recovery::revoke_then_shrink,
        recovery::suspend_and_resume,
    ];
    for placement in [Hosts, Threads] {
        Series::new("changes", placement, changes.clone()).register(&mut suite);
    }
    for version in ["2.26.2", "2.28.3"] {
        Series::new(&format!("changes_on_{version}"), Hosts, changes.clone())
            .env("NCCL_EMULATOR_VERSION", version)
            .emulator_only(why::OTHER_RELEASE)
            .register(&mut suite);
    }
    let scenarios = scenarios![
        recovery::shared_resources_are_not_revoked_or_suspended,
        recovery::each_change_has_a_deadline,
        recovery::shrink_fails_after_a_death_on_another_host,
    ];
    Series::new("failed_changes", Hosts, scenarios)
        .emulator_only(why::INJECTS)
        .register(&mut suite);

    let scenarios = scenarios![
        absence::our_kernel_names_the_absent_rank,
        absence::a_rank_panics,
        dropping::straight_after_a_launch,
        aborting::reaches_the_neighbours_at_once,
        aborting::races_with_calls_and_drop,
        recovery::revoke_then_shrink,
        recovery::suspend_and_resume,
        watchdog::a_plain_wait_ends_the_process,
    ];
    Series::new("low_latency", Threads, scenarios)
        .force_path("one-shot")
        .register(&mut suite);
    let scenarios = scenarios![
        absence::our_kernel_names_the_absent_rank,
        recovery::shrink_and_grow,
        death::mid_call,
        death::stopped,
        death::at_a_random_moment,
        death::at_a_random_moment_of_start_up,
        recovery::revoke_and_shrink_after_a_death,
    ];
    Series::new("low_latency", OneHost, scenarios)
        .force_path("two-shot")
        .spares(4)
        .register(&mut suite);

    let scenarios = scenarios![
        completion::an_await_times_out,
        leaving::a_rank_that_leaves_is_named,
        leaving::a_rank_that_is_done_may_leave,
        watchdog::abort_releases_a_plain_wait,
        recovery::regroup_without_rank_0,
        dropping::with_a_peer_gone,
    ];
    Series::new("more_low_latency", OneHost, scenarios)
        .force_path("one-shot")
        .spares(2)
        .emulator_only(why::SLOW)
        .register(&mut suite);

    let scenarios = scenarios![
        absence::our_kernel_names_the_absent_rank,
        absence::a_rank_panics,
        aborting::races_with_calls_and_drop,
        recovery::revoke_then_shrink,
    ];
    Series::new("pipelined", Threads, scenarios)
        .force_path("pipelined")
        .register(&mut suite);

    let scenarios = scenarios![
        recovery::shrink_and_grow,
        recovery::suspend_and_resume,
        recovery::revoke_then_shrink,
        absence::a_rank_panics,
        aborting::races_with_calls_and_drop,
        death::mid_call,
        recovery::regroup_without_rank_0,
        death::at_a_random_moment_of_start_up,
    ];
    Series::new("ordered", Hosts, scenarios)
        .ordered()
        .spares(2)
        .register(&mut suite);
    let scenarios = scenarios![
        recovery::revoke_then_shrink,
        watchdog::abort_releases_a_plain_wait,
        recovery::revoke_and_shrink_after_a_death,
        death::stopped,
    ];
    Series::new("ordered", OneHost, scenarios)
        .ordered()
        .spares(1)
        .register(&mut suite);

    let leak = scenarios![cycles::failed_host_collectives_keep_no_memory];
    Series::new("leaks", Threads, leak.clone())
        .emulator_only(why::FREE_MEMORY)
        .register(&mut suite);
    // CUDA tells only the whole GPU's memory use, so this joins a series that runs alone.
    let scenarios = [leak, scenarios![recovery::regroup_without_rank_0]].concat();
    Series::new("recovery", Hosts, scenarios)
        .alone()
        .register(&mut suite);
    let scenarios = scenarios![
        recovery::regroup_without_rank_0,
        recovery::revoke_and_shrink_after_a_death
    ];
    Series::new("recovery", OneHost, scenarios)
        .spares(1)
        .alone()
        .register(&mut suite);
    suite.run()
}
