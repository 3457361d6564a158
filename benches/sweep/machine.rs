//! The GPUs of all the ranks.

use std::collections::HashMap;

use nccl::cudarc::driver::sys::CUdevice_attribute as Attribute;
use nccl::{Comm, Version};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::barrier::ThreadBarrier;
use crate::job::Groups;

/// What a communicator may yet allocate on each rank, as its rings and trees connect on first use.
const RESERVE: usize = 2 << 30;

#[derive(Deserialize, Serialize)]
pub struct Device {
    pub host: String,
    pub pid: u32,
    pub ordinal: usize,
    pub pci_address: String,
    pub name: String,
    uuid: String,
    generation: i32,
    free_bytes: usize,
}

pub struct Machine<'a> {
    /// By rank.
    pub devices: Vec<Device>,
    pub groups: &'a Groups,
    pub nccl: Version,
    pub emulated: bool,
}

impl<'a> Machine<'a> {
    /// Collective.
    pub fn gather(
        barrier: &ThreadBarrier<'_>,
        thread: usize,
        comms: &[Comm],
        groups: &'a Groups,
    ) -> Result<Self> {
        let own = comms.iter().map(describe).collect::<Result<Vec<_>>>()?;
        let all = barrier.gather(thread, serde_json::to_value(own)?)?;
        let threads: Vec<Vec<_>> = serde_json::from_value(all.into())?;
        Ok(Self {
            devices: threads.into_iter().flatten().collect(),
            groups,
            nccl: nccl::version()?,
            emulated: nccl_emulator::is_installed(),
        })
    }

    pub fn ranks(&self) -> usize {
        self.devices.len()
    }

    fn ranks_by_gpu(&self) -> HashMap<&str, usize> {
        let mut ranks = HashMap::new();
        for device in &self.devices {
            *ranks.entry(&*device.uuid).or_default() += 1;
        }
        ranks
    }

    pub fn gpus(&self) -> usize {
        self.ranks_by_gpu().len()
    }

    /// The bytes that every rank can allocate, beside so many `communicators`.
    pub fn room(&self, communicators: usize) -> usize {
        let sharers = self.ranks_by_gpu();
        let room = |device: &Device| {
            let share = device.free_bytes / sharers[&*device.uuid];
            share - (communicators * RESERVE).min(share / 2)
        };
        self.devices.iter().map(room).min().unwrap_or(0)
    }

    pub fn reduces_fp8(&self) -> bool {
        self.nccl >= Version::new(2, 24, 3) && self.devices.iter().all(|gpu| gpu.generation >= 9)
    }

    /// What any figure from this machine must be quoted with.
    pub fn label(&self) -> String {
        let ranks = match (self.ranks(), self.gpus()) {
            (1, _) => "1 rank on one GPU".to_owned(),
            (ranks, 1) => format!("{ranks} ranks sharing one GPU"),
            (ranks, gpus) if gpus < ranks => format!("{ranks} ranks sharing {gpus} GPUs"),
            (ranks, gpus) => format!("{ranks} ranks on {gpus} GPUs"),
        };
        let groups = match self.groups.count() {
            1 => String::new(),
            count => format!(", in {count} groups"),
        };
        let mut cards: Vec<_> = self.devices.iter().map(|device| &*device.name).collect();
        cards.sort_unstable();
        cards.dedup();
        let warning = if self.emulated {
            "EMULATED, not a measurement: "
        } else {
            ""
        };
        format!(
            "{warning}{ranks}{groups}, {}, NCCL {}",
            cards.join(" and "),
            self.nccl
        )
    }
}

fn describe(comm: &Comm) -> Result<Device> {
    let context = comm.stream().context();
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname")?;
    Ok(Device {
        host: host.trim().into(),
        pid: std::process::id(),
        ordinal: context.ordinal(),
        pci_address: format!(
            "{:04x}:{:02x}:{:02x}",
            context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
            context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
            context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?
        ),
        name: context.name()?,
        uuid: format!("{:x?}", context.uuid()?.bytes),
        generation: context.compute_capability()?.0,
        free_bytes: context.mem_get_info()?.0,
    })
}
