//! This process's rank, size and GPU, from its launcher's variables.

#[cfg(test)]
mod tests;

use std::cell::LazyCell;
use std::fmt;

use super::launcher::{Launcher, VariableNames};
use super::slurm;
use super::variables::{Ancestors, Variables, half_set};
use crate::ffi::cuda::device_count;
use crate::net::socket::Address;
use crate::types::error::{Error, Result};
use crate::types::launch_error::LaunchError;

impl VariableNames {
    fn required(&self, variables: &Variables, name: &str) -> Result<usize, LaunchError> {
        variables
            .number(name)?
            .ok_or_else(|| match self.first_set(variables) {
                Some(_) if self.launcher == Launcher::Hydra && variables.has("PMI_PORT") => {
                    LaunchError::environment(format!(
                        "PMI_PORT is set in place of {name}. Run mpiexec without -pmi-port"
                    ))
                }
                Some(_) if self.launcher == Launcher::Pals && name == self.size => {
                    LaunchError::environment(
                        "Cray PALS started this process, but did not tell it the number of ranks. \
                         Pass that on, as in `mpiexec -n 8 --env WORLD_SIZE=8`",
                    )
                }
                Some(set) => half_set(set, name),
                None if variables.has("NCCL_RS_LAUNCHER") => half_set("NCCL_RS_LAUNCHER", name),
                None => half_set("TORCHELASTIC_RUN_ID", name),
            })
    }

    /// Removes the local values that are not meant for this process.
    fn drop_stale_values(&self, variables: &mut Variables, ancestors: Ancestors<'_>) {
        if variables.is("LOCAL_RANK", "-1") {
            variables.remove("LOCAL_RANK");
        }
        if self.launcher != Launcher::Torchrun || !master_is_loopback(variables) {
            return;
        }
        // One of torchrun's ranks may have started this one, with a rank or size of its own.
        let starter = ancestors.get(self.inherited_depth(variables, ancestors));
        for name in [self.local_rank, self.local_size] {
            if starter.is_some_and(|starter| starter.get(name) == variables.get(name)) {
                variables.remove(name);
            }
        }
    }

    /// Whether the pod itself is rank 0, as an operator makes it. The others are then other pods.
    fn is_first_pod(&self, variables: &Variables, ancestors: Ancestors<'_>) -> bool {
        variables.has("KUBERNETES_SERVICE_HOST")
            && variables.is(self.rank, "0")
            && self.inherited_depth(variables, ancestors) == ancestors.len()
    }

    fn read(
        &self,
        mut variables: Variables,
        ancestors: Ancestors<'_>,
    ) -> Result<Launch, LaunchError> {
        self.drop_stale_values(&mut variables, ancestors);
        let rank = self.required(&variables, self.rank)?;
        let size = self.required(&variables, self.size)?;
        let mut local_rank = variables.number(self.local_rank)?;
        let mut local_size = match self.launcher {
            Launcher::Slurm => slurm::local_size(&variables, size)?,
            Launcher::Flux => variables.is("FLUX_JOB_NNODES", "1").then_some(size),
            _ => variables.number(self.local_size)?,
        };

        let contradiction = |name, relation, other| {
            let value = variables.get(other).unwrap_or_default();
            Err(variables.invalid(name, format!("{relation} {other}, which is {value:?}")))
        };
        if rank >= size {
            return contradiction(self.rank, "below", self.size);
        }
        if local_size == Some(0) {
            return Err(variables.invalid(self.local_size, "at least 1"));
        }
        if local_size.is_some_and(|local_size| local_size > size) {
            return contradiction(self.local_size, "at most", self.size);
        }
        if local_rank.is_some_and(|local_rank| local_rank >= local_size.unwrap_or(size)) {
            return contradiction(
                self.local_rank,
                "below",
                local_size.map_or(self.size, |_| self.local_size),
            );
        }

        let mut spans_hosts = local_size.is_some_and(|local_size| local_size < size);
        if size == 1 {
            local_size = Some(1);
        } else if local_size.is_none()
            && self.launcher.is_set_by_hand()
            && master_is_loopback(&variables)
        {
            if self.is_first_pod(&variables, ancestors) {
                spans_hosts = true;
                local_rank.get_or_insert(0);
            } else {
                local_size = Some(size);
            }
        }
        if local_size == Some(size) {
            local_rank.get_or_insert(rank);
        }
        let job = self
            .job
            .iter()
            .copied()
            .chain(["NCCL_RS_JOB"])
            .filter_map(|name| variables.get(name));
        let job = job.collect::<Vec<_>>().join("/");
        Ok(Launch {
            launcher: self.launcher,
            rank,
            size,
            local_rank,
            local_size,
            spans_hosts,
            job,
            variables,
        })
    }
}

fn master_is_loopback(variables: &Variables) -> bool {
    variables
        .get("MASTER_ADDR")
        .is_some_and(Address::is_loopback)
}

/// This process's place in its job, as the launcher told it.
#[derive(Clone)]
pub struct Launch {
    launcher: Launcher,
    rank: usize,
    size: usize,
    local_rank: Option<usize>,
    local_size: Option<usize>,
    /// False also where that is not known.
    pub(super) spans_hosts: bool,
    pub(crate) job: String,
    pub(super) variables: Variables,
}

impl Launch {
    /// Reads the variables of the innermost launcher, or of the one that `NCCL_RS_LAUNCHER` names.
    /// It needs no GPU and talks to no one.
    ///
    /// The rank, size, local rank and local size all come from one launcher. To find the innermost, it looks
    /// at the process's ancestors: an outer launcher's variables were already set in more of them.
    /// `LOCAL_RANK=-1`, or `WORLD_SIZE=1` with no rank, means a single rank.
    ///
    /// # Errors
    /// [`LaunchError::Environment`] names variables that are half set, not numbers, or contradictory,
    /// and those of a launcher that this crate does not know.
    pub fn detect() -> Result<Self> {
        Ok(Self::read(
            Variables::of_this_process(),
            Variables::of_ancestors,
        )?)
    }

    pub(super) fn read(
        variables: Variables,
        ancestors: impl FnOnce() -> Vec<Variables>,
    ) -> Result<Self, LaunchError> {
        let ancestors = LazyCell::new(ancestors);
        match VariableNames::detect(&variables, &ancestors)? {
            Some(names) => names.read(variables, &ancestors),
            None => Ok(Self {
                launcher: Launcher::Alone,
                rank: 0,
                size: 1,
                local_rank: Some(0),
                local_size: Some(1),
                spans_hosts: false,
                job: String::new(),
                variables,
            }),
        }
    }

    /// The launcher that all the other values come from.
    pub fn launcher(&self) -> Launcher {
        self.launcher
    }

    /// This process's number in the job, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's number on its host. Only [`Launcher::Plain`] commonly leaves it unsaid.
    pub fn local_rank(&self) -> Option<usize> {
        self.local_rank
    }

    /// The number of the job's processes on this host, where the launcher says.
    pub fn local_size(&self) -> Option<usize> {
        self.local_size
    }

    /// The ordinal of this rank's GPU: 0 if one is visible, or if it sees only those that srun
    /// gave its task; else the local rank.
    ///
    /// # Errors
    /// [`LaunchError::TooFewGpus`] if several are visible, but fewer than this host has ranks.
    pub fn device(&self) -> Result<usize> {
        let gpus = device_count()?;
        if self.launcher == Launcher::Slurm && slurm::gpus_per_task(&self.variables) == Some(gpus) {
            return Ok(0);
        }
        device_for(self.local_rank, self.local_size, gpus)
    }
}

pub(super) fn device_for(
    local_rank: Option<usize>,
    local_size: Option<usize>,
    gpus: usize,
) -> Result<usize> {
    match (gpus, local_rank) {
        (0, _) => Err(Error::NoGpu),
        (1, _) => Ok(0),
        (_, Some(local_rank)) => match local_size.unwrap_or(local_rank + 1) {
            local_ranks if local_ranks > gpus => {
                Err(LaunchError::TooFewGpus { local_ranks, gpus }.into())
            }
            _ => Ok(local_rank),
        },
        (_, None) => Err(LaunchError::environment(format!(
            "{gpus} GPUs are visible, but nothing says which is this rank's. Set LOCAL_RANK beside \
             RANK, or show each rank one GPU with CUDA_VISIBLE_DEVICES"
        ))
        .into()),
    }
}

/// Leaves out the environment, which holds secrets.
impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("launcher", &self.launcher)
            .field("rank", &self.rank)
            .field("size", &self.size)
            .field("local_rank", &self.local_rank)
            .field("local_size", &self.local_size)
            .finish_non_exhaustive()
    }
}
