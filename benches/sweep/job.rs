//! How the processes meet, and divide into groups that each have their own communicator.

use std::collections::BTreeMap;
use std::sync::Arc;

use nccl::cudarc::driver::CudaStream;
use nccl::{Comm, CommBuilder, UniqueId};

use crate::Result;
use crate::placement::Placement;

pub struct Job {
    /// One rank in each process, if there are several.
    pub process_comm: Option<Comm>,
    pub groups: Groups,
    process: usize,
}

/// With no split there is one group.
pub struct Groups {
    by_process: Vec<usize>,
    ranks_in_a_process: usize,
}

impl Job {
    /// Also gives the communicators of this process's ranks. Collective.
    pub fn start(placement: &Placement, builder: &CommBuilder) -> Result<(Self, Vec<Comm>)> {
        let (launch, streams) = (&placement.launch, placement.new_streams()?);
        let mut job = Self {
            process_comm: None,
            groups: Groups {
                by_process: vec![placement.group.unwrap_or(0)],
                ranks_in_a_process: streams.len(),
            },
            process: launch.rank(),
        };
        if launch.size() > 1 {
            let (stream, rendezvous) = (Arc::clone(&streams[0]), launch.rendezvous()?);
            let comm = builder.meet(stream, &*rendezvous, launch.rank(), launch.size())?;
            // A launcher may have given the variable to only some hosts.
            let groups = comm.all_gather_bytes(&job.groups.by_process[0].to_le_bytes())?;
            let group = |bytes: &Vec<u8>| Ok(usize::from_le_bytes(bytes[..].try_into()?));
            job.groups.by_process = groups.iter().map(group).collect::<Result<_>>()?;
            if streams.len() == 1 && job.groups.count() == 1 {
                job.process_comm = Some(comm.on(comm.stream()));
                return Ok((job, vec![comm]));
            }
            job.process_comm = Some(comm);
        }
        let comms = job.connect(builder, &streams)?;
        Ok((job, comms))
    }

    /// A new communicator of this process's group, with a rank for each stream. Collective.
    pub fn connect(&self, builder: &CommBuilder, streams: &[Arc<CudaStream>]) -> Result<Vec<Comm>> {
        let groups = &self.groups.by_process;
        let is_member = |process: &usize| groups[*process] == groups[self.process];
        let members = Vec::from_iter((0..groups.len()).filter(is_member));
        let before = members.partition_point(|&process| process < self.process);
        let mut id = match before {
            0 => UniqueId::new()?.as_bytes().to_vec(),
            _ => Vec::new(),
        };
        if let Some(comm) = &self.process_comm {
            id = comm.all_gather_bytes(&id)?.swap_remove(members[0]);
        }
        let (id, each) = (UniqueId::from_bytes(id[..].try_into()?), streams.len());
        Ok(builder.init_many(streams, &id, before * each, members.len() * each)?)
    }
}

impl Groups {
    /// The group of a rank, which is counted through the whole job.
    pub fn of(&self, rank: usize) -> usize {
        self.by_process[rank / self.ranks_in_a_process]
    }

    /// How many ranks each has.
    fn sizes(&self) -> BTreeMap<usize, usize> {
        let mut sizes = BTreeMap::new();
        for &group in &self.by_process {
            *sizes.entry(group).or_default() += self.ranks_in_a_process;
        }
        sizes
    }

    pub fn count(&self) -> usize {
        self.sizes().len()
    }

    /// The ranks of the group that prints.
    pub fn ranks_in_first(&self) -> usize {
        self.sizes()[&self.of(0)]
    }

    /// All groups go through the same rows, so this one limits the roots.
    pub fn ranks_in_smallest(&self) -> usize {
        self.sizes().into_values().min().unwrap_or(0)
    }
}
