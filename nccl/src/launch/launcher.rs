//! The launchers, their variables, and which of them started this process.

use std::fmt;

use super::slurm;
use super::variables::{Ancestors, Variables};
use crate::types::launch_error::LaunchError;

/// A family of launchers that set the same variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Launcher {
    /// None: the process is a world of one.
    Alone,
    /// PyTorch's `torchrun`.
    Torchrun,
    /// Open MPI's `mpirun`, version 4 or 5.
    OpenMpi,
    /// MPICH's `mpiexec`, and others that set `PMI_RANK` and `PMI_SIZE`.
    Hydra,
    /// Slurm's `srun`.
    Slurm,
    /// Anything that sets `RANK` and `WORLD_SIZE`, as on Kubernetes.
    Plain,
    /// `flux run` and `flux submit`.
    Flux,
    /// The `mpiexec` and `aprun` of HPE Cray's Parallel Application Launch Service.
    Pals,
    /// MVAPICH's `mpirun_rsh`. Its `mpiexec` is [`Hydra`](Self::Hydra).
    Mvapich,
}

impl Launcher {
    /// Whether it uses PyTorch's variables, which scripts and people also set themselves.
    pub(super) fn is_set_by_hand(self) -> bool {
        matches!(self, Self::Plain | Self::Torchrun)
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Alone => "no launcher",
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "Open MPI",
            Self::Hydra => "Hydra",
            Self::Slurm => "Slurm",
            Self::Plain => "RANK and WORLD_SIZE",
            Self::Flux => "Flux",
            Self::Pals => "Cray PALS",
            Self::Mvapich => "MVAPICH",
        })
    }
}

/// The names of one launcher's variables.
pub(super) struct VariableNames {
    pub launcher: Launcher,
    /// What `NCCL_RS_LAUNCHER` may call it.
    aliases: &'static [&'static str],
    pub rank: &'static str,
    pub size: &'static str,
    pub local_rank: &'static str,
    pub local_size: &'static str,
    /// Together these tell the job from others that run at the same time.
    pub job: &'static [&'static str],
}

const PLAIN: VariableNames = VariableNames {
    launcher: Launcher::Plain,
    aliases: &["plain", "env"],
    rank: "RANK",
    size: "WORLD_SIZE",
    local_rank: "LOCAL_RANK",
    local_size: "LOCAL_WORLD_SIZE",
    job: &[],
};

const PALS: VariableNames = VariableNames {
    launcher: Launcher::Pals,
    aliases: &["pals", "craypals", "cray"],
    rank: "PALS_RANKID",
    size: "PMI_SIZE",
    local_rank: "PALS_LOCAL_RANKID",
    local_size: "PALS_LOCAL_SIZE",
    job: &["PALS_APID"],
};

/// In the order in which launchers usually nest, innermost first. Those that may lack a size or a
/// channel come after the plain variables, which scripts set to make up for that.
pub(super) const LAUNCHERS: [VariableNames; 10] = [
    VariableNames {
        launcher: Launcher::Torchrun,
        aliases: &["torchrun", "torch"],
        // Not the restart count: each node keeps its own, and they can differ.
        job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
        ..PLAIN
    },
    VariableNames {
        launcher: Launcher::OpenMpi,
        aliases: &["openmpi", "ompi"],
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    VariableNames {
        launcher: Launcher::Hydra,
        aliases: &["hydra", "mpich"],
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        local_size: "MPI_LOCALNRANKS",
        job: &[],
    },
    VariableNames {
        launcher: Launcher::Flux,
        aliases: &["flux"],
        rank: "FLUX_TASK_RANK",
        size: "FLUX_JOB_SIZE",
        local_rank: "FLUX_TASK_LOCAL_ID",
        // Flux has none. On one node it is the job's size.
        local_size: "FLUX_JOB_SIZE",
        job: &["FLUX_JOB_ID"],
    },
    VariableNames {
        launcher: Launcher::Slurm,
        aliases: &["slurm", "srun"],
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    PLAIN,
    PALS,
    // Set up for PMIx, PALS gives no size.
    VariableNames {
        size: "WORLD_SIZE",
        ..PALS
    },
    VariableNames {
        launcher: Launcher::Mvapich,
        aliases: &["mvapich", "mvapich2", "mpirunrsh"],
        rank: "MV2_COMM_WORLD_RANK",
        size: "MV2_COMM_WORLD_SIZE",
        local_rank: "MV2_COMM_WORLD_LOCAL_RANK",
        local_size: "MV2_COMM_WORLD_LOCAL_SIZE",
        job: &["MPIRUN_ID"],
    },
    VariableNames {
        launcher: Launcher::Mvapich,
        aliases: &["mvapich", "mpirunrsh"],
        rank: "MVP_COMM_WORLD_RANK",
        size: "MVP_COMM_WORLD_SIZE",
        local_rank: "MVP_COMM_WORLD_LOCAL_RANK",
        local_size: "MVP_COMM_WORLD_LOCAL_SIZE",
        job: &["MPIRUN_ID"],
    },
];

/// Ranks from launchers that are not in the table, such as jsrun and the aprun of older Crays.
const OTHER_RANKS: [&str; 5] = [
    "PMIX_RANK",
    "PMI_ID",
    "JSM_NAMESPACE_RANK",
    "ALPS_APP_PE",
    "MPIRUN_RANK",
];

impl VariableNames {
    pub fn all(&self) -> [&'static str; 4] {
        [self.rank, self.size, self.local_rank, self.local_size]
    }

    pub fn first_set(&self, variables: &Variables) -> Option<&'static str> {
        self.all().into_iter().find(|name| variables.has(name))
    }

    fn is_present(&self, variables: &Variables) -> bool {
        let any_set = self.first_set(variables).is_some();
        match self.launcher {
            Launcher::Torchrun => variables.has("TORCHELASTIC_RUN_ID"),
            Launcher::Slurm => slurm::in_step(variables),
            // Slurm, Flux and PALS set PMI_RANK as well.
            Launcher::Hydra => {
                let is_anothers = slurm::in_step(variables)
                    || variables.has("FLUX_TASK_RANK")
                    || in_pals(variables);
                variables.has(self.local_rank) || any_set && !is_anothers
            }
            Launcher::Pals => {
                in_pals(variables) && variables.has(PALS.size) == (self.size == PALS.size)
            }
            // Scripts export some of these for PyTorch under every launcher, so only a full set counts.
            Launcher::Plain => {
                let can_meet = variables.has("MASTER_ADDR") || variables.has("NCCL_RS_RENDEZVOUS");
                let is_whole = variables.has(self.rank) && variables.has(self.size);
                is_whole && can_meet && !says_not_distributed(variables)
            }
            // Scripts export their local values for other libraries, under any launcher.
            Launcher::Flux | Launcher::Mvapich => variables.has(self.rank),
            _ => any_set,
        }
    }

    /// How many generations of ancestors already had this rank. The innermost launcher has fewest.
    pub fn inherited_depth(&self, variables: &Variables, ancestors: &[Variables]) -> usize {
        let inherited = |from: &&Variables| {
            [self.rank, self.size]
                .iter()
                .all(|name| from.get(name) == variables.get(name))
        };
        ancestors.iter().take_while(inherited).count()
    }

    /// `None` for a process that runs alone.
    pub fn detect(
        variables: &Variables,
        ancestors: Ancestors<'_>,
    ) -> Result<Option<&'static Self>, LaunchError> {
        if let Some(name) = variables.get("NCCL_RS_LAUNCHER") {
            return Self::named(name, variables);
        }
        let present = Vec::from_iter(LAUNCHERS.iter().filter(|names| names.is_present(variables)));
        let ancestors: &[_] = if present.len() > 1 { ancestors } else { &[] };
        let innermost = present.into_iter().min_by_key(|names| {
            // A default that an image or a profile exports must not split a launcher's job.
            let is_default = names.launcher == Launcher::Plain && variables.is(names.size, "1");
            (names.inherited_depth(variables, ancestors), is_default)
        });
        let is_plain = PLAIN.first_set(variables).is_some() && !says_not_distributed(variables);
        let names = innermost.or(is_plain.then_some(&PLAIN));
        if names.is_none() {
            check_alone(variables)?;
        }
        Ok(names)
    }

    fn named(name: &str, variables: &Variables) -> Result<Option<&'static Self>, LaunchError> {
        let name = name.to_lowercase().replace([' ', '-', '_'], "");
        let named = LAUNCHERS
            .iter()
            .filter(|names| names.aliases.contains(&name.as_str()))
            .min_by_key(|names| !variables.has(names.size));
        if named.is_none() && !matches!(name.as_str(), "none" | "alone") {
            return Err(variables.invalid(
                "NCCL_RS_LAUNCHER",
                "`openmpi`, `hydra`, `slurm`, `torchrun`, `flux`, `pals`, `mvapich`, `plain` or `none`",
            ));
        }
        Ok(named)
    }
}

/// On a Cray, Flux and Slurm set PALS's variables too, even in an allocation's shell.
fn in_pals(variables: &Variables) -> bool {
    variables.has(PALS.rank) && !variables.has("FLUX_URI") && !variables.has("SLURM_STEP_ID")
}

/// PyTorch's scripts say so with -1 for a rank, or with a size of 1 and no rank.
fn says_not_distributed(variables: &Variables) -> bool {
    let allows = |name, usual| {
        let value = variables.get(name);
        value.is_none_or(|value| value == "-1" || Some(value) == usual)
    };
    allows(PLAIN.rank, None)
        && allows(PLAIN.size, Some("1"))
        && allows(
            PLAIN.local_rank,
            variables.is(PLAIN.size, "1").then_some("0"),
        )
        && allows(PLAIN.local_size, Some("1"))
}

/// Several ranks of a launcher that is not known must not each become a world of one.
fn check_alone(variables: &Variables) -> Result<(), LaunchError> {
    // A batch script is task 0 too. Any other task is in a step whose variables were filtered.
    let is_filtered = |name: &&str| !variables.is(name, "0") && !variables.has("SLURM_STEP_ID");
    let task = Some("SLURM_PROCID").filter(is_filtered);
    let mut ranks = OTHER_RANKS.into_iter().chain(task);
    match ranks.find(|name| variables.has(name)) {
        Some(name) => Err(LaunchError::environment(format!(
            "{name} is set by a launcher that gives no world size that this crate knows. Set RANK \
             and WORLD_SIZE, or NCCL_RS_LAUNCHER=none to run alone"
        ))),
        None => Ok(()),
    }
}
