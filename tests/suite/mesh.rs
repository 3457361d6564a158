//! A grid of communicators.

use nccl_harness::fixture::{Fixture, assert_fails, assert_says};
use nccl_harness::{Result, Suite, why};

use crate::cases::case;

pub fn register(suite: &mut Suite) {
    case(suite, the_last_axis_varies_fastest)
        .on("p2,t8")
        .gpu_layouts("p2", why::SLOW);
    case(suite, it_needs_no_split_of_nccls)
        .env("NCCL_EMULATOR_VERSION", "2.15.5")
        .emulator_only(why::OTHER_RELEASE)
        .on("t4");
    case(suite, bad_axes_are_an_error_on_every_rank).on("p2,t4");
}

fn the_last_axis_varies_fastest(fixture: &Fixture) -> Result {
    let (rank, tp) = (fixture.rank(), fixture.size() / 2);
    let axes = [("dp", 2), ("pp", 1), ("tp", tp)];
    let mesh = fixture.between_barriers(|| Ok(fixture.comm.mesh(&axes)?))?;
    assert_eq!(mesh.coordinates(), [rank / tp, 0, rank % tp]);
    assert_eq!(mesh.parent_rank_at(&mesh.coordinates())?, rank);
    let members = [
        vec![rank % tp, rank % tp + tp],
        vec![rank],
        Vec::from_iter((0..tp).map(|other| rank / tp * tp + other)),
    ];
    for ((name, comm), members) in mesh.axes().zip(members) {
        assert_eq!(mesh.parent_ranks(name)?, members);
        let gathered = mesh[name].all_gather_bytes(&[rank as u8])?.concat();
        assert_eq!(
            Vec::from_iter(gathered.into_iter().map(usize::from)),
            members
        );
        let history = comm.write_history(fixture.world.scratch_dir())?;
        assert_says(std::fs::read_to_string(history)?, &[&format!("{name:?}")]);
    }
    assert_fails(mesh.get("ep"), r#"The axes are ["dp", "pp", "tp"]"#);
    assert_fails(mesh.parent_rank_at(&[0, 0]), "holds 2 elements but needs 3");
    assert_fails(mesh.parent_rank_at(&[2, 0, 0]), "is 2 but must be below 2");
    fixture.between_barriers(move || {
        drop(mesh);
        Ok(())
    })
}

fn it_needs_no_split_of_nccls(fixture: &Fixture) -> Result {
    the_last_axis_varies_fastest(fixture)
}

fn bad_axes_are_an_error_on_every_rank(fixture: &Fixture) -> Result {
    let (comm, size) = (&fixture.comm, fixture.size());
    let only_the_last = size + usize::from(fixture.is_last());
    for (axes, text) in [
        (&[("dp", size), ("tp", 2)][..], "multiply to"),
        (&[("dp", 0)], "multiply to 0"),
        (&[], "multiply to 1"),
        (&[("dp", usize::MAX), ("tp", usize::MAX)], "multiply to"),
        (&[("dp", size), ("dp", 1)], "two axes are named"),
        (&[("dp", only_the_last)], "the ranks made different calls"),
    ] {
        assert!(assert_fails(comm.mesh(axes), text).communicator_survived());
    }
    fixture.assert_usable(comm)
}
