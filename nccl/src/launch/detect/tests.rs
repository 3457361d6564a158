use proptest::prelude::*;

use super::*;
use crate::launch::launcher::LAUNCHERS;
use crate::launch::tests::{launch, variables};
use crate::launch::variables::MAX_RANKS;
use crate::net::tests::seeded;

const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4";
const HYDRA: &str = "PMI_RANK=2 PMI_SIZE=6 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2";
const SRUN: &str = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_NTASKS=64";
const TORCHRUN: &str =
    "TORCHELASTIC_RUN_ID=none RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a";
const PLAIN: &str = "RANK=6 WORLD_SIZE=7 MASTER_ADDR=a";

fn place(text: &str) -> (Launcher, usize, usize, Option<usize>, Option<usize>) {
    let launch = launch(text).unwrap();
    (
        launch.launcher,
        launch.rank,
        launch.size,
        launch.local_rank,
        launch.local_size,
    )
}

#[test]
fn each_family_is_read() {
    assert_eq!(place(""), (Launcher::Alone, 0, 1, Some(0), Some(1)));
    assert_eq!(place(OPEN_MPI), (Launcher::OpenMpi, 5, 8, Some(1), Some(4)));
    assert_eq!(place(HYDRA), (Launcher::Hydra, 2, 6, Some(0), Some(2)));
    assert_eq!(place(SRUN), (Launcher::Slurm, 9, 11, Some(1), Some(3)));
    assert_eq!(
        place(TORCHRUN),
        (Launcher::Torchrun, 3, 4, Some(1), Some(2))
    );
    assert_eq!(place(PLAIN), (Launcher::Plain, 6, 7, None, None));
    assert_eq!(
        place("RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost"),
        (Launcher::Plain, 1, 2, Some(1), Some(2))
    );
}

#[test]
fn flux_pals_and_mvapich_are_read() {
    let flux = "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=2";
    let on_a_cray = format!("{flux} PMI_RANK=3 PMI_SIZE=4 PALS_RANKID=3 FLUX_URI=u");
    assert_eq!(place(&on_a_cray), (Launcher::Flux, 3, 4, Some(1), None));
    let pals = "PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4";
    for size in ["PMI_RANK=5 PMI_SIZE=8", "PMIX_RANK=5 WORLD_SIZE=8"] {
        let expected = (Launcher::Pals, 5, 8, Some(1), Some(4));
        assert_eq!(place(&format!("{pals} {size}")), expected);
    }
    let mvapich = "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_RANK=0";
    assert_eq!(place(mvapich), (Launcher::Mvapich, 1, 2, Some(0), None));
    assert_eq!(place("MV2_COMM_WORLD_LOCAL_SIZE=16").0, Launcher::Alone);
}

#[test]
fn several_ranks_never_become_worlds_of_one() {
    for text in [
        "PALS_RANKID=0 PALS_LOCAL_SIZE=4",
        "ALPS_APP_PE=0",
        "JSM_NAMESPACE_RANK=1",
        "PMI_ID=0 PMI_PORT=a:1",
        "SLURM_PROCID=2",
    ] {
        let message = launch(text).unwrap_err().to_string();
        assert!(message.contains("WORLD_SIZE"), "{text}: {message}");
    }
    let with_a_default = format!("{SRUN} RANK=0 WORLD_SIZE=1 MASTER_ADDR=a");
    assert_eq!(place(&with_a_default).0, Launcher::Slurm);
}

#[test]
fn pytorchs_ways_to_say_not_distributed() {
    for text in [
        "LOCAL_RANK=-1",
        "WORLD_SIZE=1",
        "RANK=-1 LOCAL_RANK=-1 WORLD_SIZE=1",
    ] {
        assert_eq!(place(text), (Launcher::Alone, 0, 1, Some(0), Some(1)));
    }
    assert_eq!(place(&format!("{PLAIN} LOCAL_RANK=-1")), place(PLAIN));
}

#[test]
fn a_pod_that_is_told_localhost_expects_other_pods() {
    let first = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost";
    assert!(!launch(first).unwrap().spans_hosts);
    assert!(
        launch(&format!("{first} KUBERNETES_SERVICE_HOST=k"))
            .unwrap()
            .spans_hosts
    );
}

#[test]
fn shells_of_an_allocation_are_not_a_launch() {
    let sbatch =
        "SLURM_JOB_ID=1 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 MASTER_ADDR=a MASTER_PORT=1";
    assert_eq!(place(sbatch).0, Launcher::Alone);
    assert_eq!(
        place(&format!("{SRUN} SLURM_STEP_ID=4294967290")).0,
        Launcher::Alone
    );
}

#[test]
fn all_values_come_from_the_innermost_launcher() {
    for (inner, outer) in [
        (OPEN_MPI, SRUN),
        (HYDRA, SRUN),
        (TORCHRUN, SRUN),
        (TORCHRUN, OPEN_MPI),
        (OPEN_MPI, PLAIN),
        (SRUN, "WORLD_SIZE=3 MASTER_ADDR=a"),
        (SRUN, "PMI_RANK=9 PMI_SIZE=11 PMI_FD=4"),
    ] {
        assert_eq!(
            place(&format!("{outer} {inner}")),
            place(inner),
            "{inner} in {outer}"
        );
    }
}

#[test]
fn ancestors_show_an_unusual_nesting() {
    for (inner, outer) in [(PLAIN, SRUN), (SRUN, OPEN_MPI), (OPEN_MPI, TORCHRUN)] {
        let nested = Launch::read(variables(&format!("{outer} {inner}")), || {
            vec![variables(outer)]
        });
        assert_eq!(nested.unwrap().launcher, place(inner).0);
    }
}

#[test]
fn the_user_can_name_the_launcher() {
    assert_eq!(
        place(&format!("{OPEN_MPI} {SRUN} NCCL_RS_LAUNCHER=Slurm")),
        place(SRUN)
    );
    assert_eq!(
        place(&format!("{TORCHRUN} {OPEN_MPI} NCCL_RS_LAUNCHER=Open-MPI")),
        place(OPEN_MPI)
    );
    assert_eq!(
        place(&format!("{OPEN_MPI} NCCL_RS_LAUNCHER=none")),
        place("")
    );
}

#[test]
fn stray_spaces_do_not_matter() {
    let spaced = Variables::parse(
        ["RANK= 1\n", "WORLD_SIZE=\t02 ", "LOCAL_RANK= ", "PMI_RANK="].into_iter(),
    );
    let launch = Launch::read(spaced, Vec::new).unwrap();
    assert_eq!(
        (launch.launcher, launch.rank, launch.size, launch.local_rank),
        (Launcher::Plain, 1, 2, None)
    );
}

#[test]
fn errors_name_the_variables() {
    for (text, names) in [
        ("RANK=0", ["RANK is set", "WORLD_SIZE is not"]),
        ("WORLD_SIZE=2", ["WORLD_SIZE is set", "RANK is not"]),
        ("LOCAL_RANK=0", ["LOCAL_RANK is set", " RANK is not"]),
        (
            "OMPI_COMM_WORLD_SIZE=2",
            ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"],
        ),
        (
            "SLURM_STEP_NUM_TASKS=2",
            ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID"],
        ),
        ("TORCHELASTIC_RUN_ID=a", ["TORCHELASTIC_RUN_ID", "RANK"]),
        (
            "MPI_LOCALRANKID=0 PMI_ID=0 PMI_PORT=a:1",
            ["PMI_PORT", "-pmi-port"],
        ),
        ("PMIX_RANK=1", ["PMIX_RANK", "WORLD_SIZE"]),
        ("RANK=one WORLD_SIZE=2", ["RANK", "\"one\""]),
        ("RANK=-1 WORLD_SIZE=2", ["RANK", "\"-1\""]),
        ("RANK=0 WORLD_SIZE=2147483648", ["WORLD_SIZE", "2147483647"]),
        ("RANK=2 WORLD_SIZE=2", ["RANK", "below WORLD_SIZE"]),
        ("RANK=0 WORLD_SIZE=0", ["RANK", "below WORLD_SIZE"]),
        (
            "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=0",
            ["LOCAL_WORLD_SIZE", "at least 1"],
        ),
        (
            "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=3",
            ["LOCAL_WORLD_SIZE", "at most WORLD_SIZE"],
        ),
        (
            "RANK=3 WORLD_SIZE=4 LOCAL_RANK=2 LOCAL_WORLD_SIZE=2",
            ["LOCAL_RANK", "below LOCAL_WORLD_SIZE"],
        ),
        (
            &format!("{SRUN} SLURM_NODEID=3"),
            ["SLURM_NODEID", "SLURM_STEP_TASKS_PER_NODE"],
        ),
        (
            &format!("{SRUN} SLURM_STEP_NUM_TASKS=12"),
            ["SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"],
        ),
        ("NCCL_RS_LAUNCHER=pbs", ["NCCL_RS_LAUNCHER", "`slurm`"]),
        (
            "NCCL_RS_LAUNCHER=slurm",
            ["NCCL_RS_LAUNCHER", "SLURM_PROCID"],
        ),
    ] {
        let message = launch(text).unwrap_err().to_string();
        assert!(
            names.iter().all(|name| message.contains(name)),
            "{text}: {message}"
        );
    }
}

#[test]
fn a_rank_takes_the_only_gpu_or_its_own() {
    assert_eq!(device_for(Some(3), Some(4), 1).unwrap(), 0);
    assert_eq!(device_for(None, None, 1).unwrap(), 0);
    assert_eq!(device_for(Some(3), Some(4), 8).unwrap(), 3);
    for (local_rank, local_size) in [(0, Some(5)), (4, None)] {
        let message = device_for(Some(local_rank), local_size, 2)
            .unwrap_err()
            .to_string();
        assert!(
            message.contains("5 ranks") && message.contains("2 GPUs"),
            "{message}"
        );
    }
    assert!(
        device_for(None, None, 2)
            .unwrap_err()
            .to_string()
            .contains("LOCAL_RANK")
    );
}

#[test]
fn debug_hides_the_environment() {
    assert!(
        !format!("{:?}", launch(&format!("{PLAIN} NCCL_RS_SECRET=hunter2"))).contains("hunter2")
    );
}

fn any_variables() -> impl Strategy<Value = Variables> {
    let family = prop::sample::select(LAUNCHERS.iter().map(VariableNames::all).collect::<Vec<_>>());
    let values = prop::array::uniform5("[0-4]| [0-9] |[0-9]{0,21}|[1-3]\\(x[0-2]\\)|.{0,3}");
    (family, values).prop_map(|(names, values)| {
        let pairs = names.into_iter().chain(["SLURM_NODEID"]).zip(values);
        let assignments = Vec::from_iter(pairs.map(|(name, value)| format!("{name}={value}")));
        Variables::parse(assignments.iter().map(String::as_str))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4096, ..seeded() })]

    #[test]
    fn whatever_is_accepted_is_consistent(variables in any_variables()) {
        if let Ok(launch) = Launch::read(variables, Vec::new) {
            let local_size = launch.local_size.unwrap_or(launch.size);
            prop_assert!(launch.rank < launch.size && launch.size <= MAX_RANKS);
            prop_assert!(launch.local_rank.unwrap_or(0) < local_size && local_size <= launch.size);
        }
    }
}
