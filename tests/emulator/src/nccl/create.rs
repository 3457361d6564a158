//! The calls that make a communicator.

use std::sync::Arc;

use nccl_sys::ncclConfig_t;

use super::comm::{COMMS, Claim, Comm};
use super::config::Config;
use super::inbox::tag;
use super::rendezvous::{self, Member, UniqueId};
use super::status::{Status, refuse};
use super::{
    Result, call, cancel, current_device, group, grouped_call, lifecycle, require, to_bytes,
    to_words,
};
use crate::boundary::{Handle, Ptr, violation};
use crate::cuda::device;

const NO_COLOR: i32 = -1;
const SHRINK_ABORT: i32 = 1;

/// For the calls that report success while their job is still running.
pub fn hide_progress(status: Status) -> Status {
    if status == Status::IN_PROGRESS {
        Status::SUCCESS
    } else {
        status
    }
}

/// A communicator whose creation fails stays in the caller's slot, and must be aborted.
fn record_failure(comm: &Comm, result: Result) -> Result {
    result.inspect_err(|&status| comm.state().status = status)
}

fn init(device: i32, config: Config, id: UniqueId, rank: i32, size: i32) -> Result<Handle> {
    require(
        (0..size).contains(&rank),
        &format!("invalid rank requested: {rank}/{size}"),
    )?;
    let comm = Comm::new(device, config)?;
    group::defer(Claim::new(comm.clone()), move |comm| {
        record_failure(
            comm,
            rendezvous::meet(comm, id, rank as usize, size as usize),
        )
    });
    Ok(COMMS.add(comm))
}

fn init_here(
    out: Ptr<Handle>,
    config: Option<Ptr<ncclConfig_t>>,
    id: UniqueId,
    rank: i32,
    size: i32,
) -> Result {
    init(
        current_device()?,
        Config::new(config, None)?,
        id,
        rank,
        size,
    )
    .map(|comm| out.set(comm))
}

pub extern "C" fn ncclGetUniqueId(out: Ptr<UniqueId>) -> Status {
    call("ncclGetUniqueId", || {
        require(!out.is_null(), "out argument is NULL")?;
        rendezvous::new_id().map(|id| out.set(id))
    })
}

pub extern "C" fn ncclCommInitRank(out: Ptr<Handle>, size: i32, id: UniqueId, rank: i32) -> Status {
    grouped_call("ncclCommInitRank", || init_here(out, None, id, rank, size))
}

pub extern "C" fn ncclCommInitRankConfig(
    out: Ptr<Handle>,
    size: i32,
    id: UniqueId,
    rank: i32,
    config: Ptr<ncclConfig_t>,
) -> Status {
    grouped_call("ncclCommInitRankConfig", || {
        init_here(out, Some(config), id, rank, size)
    })
}

pub extern "C" fn ncclCommInitRankScalable(
    out: Ptr<Handle>,
    size: i32,
    rank: i32,
    id_count: i32,
    ids: Ptr<UniqueId>,
    config: Ptr<ncclConfig_t>,
) -> Status {
    grouped_call("ncclCommInitRankScalable", || {
        require(
            (1..=size).contains(&id_count),
            "there must be between one id and one for each rank",
        )?;
        init_here(
            out,
            Some(config),
            ids.read(id_count as usize)[0],
            rank,
            size,
        )
    })
}

pub extern "C" fn ncclCommInitAll(out: Ptr<Handle>, count: i32, devices: Ptr<i32>) -> Status {
    hide_progress(grouped_call("ncclCommInitAll", || {
        current_device()?;
        require(count >= 0, "invalid device count")?;
        let devices = if devices.is_null() {
            (0..count).collect()
        } else {
            devices.read(count as usize)
        };
        require(
            devices
                .iter()
                .all(|&device| device::checked(device).is_ok()),
            "invalid device",
        )?;
        let (id, config) = (rendezvous::new_id()?, Config::new(None, None)?);
        let comms = (0..)
            .zip(devices)
            .map(|(rank, device)| init(device, config, id, rank, count));
        comms
            .collect::<Result<Vec<_>>>()
            .map(|comms| out.write(&comms))
    }))
}

/// Makes a child of the `ranks` of `parent` that have this rank's colour, ordered by key.
fn derive(
    parent: &Comm,
    ranks: &[usize],
    [color, key]: [i32; 2],
    config: Config,
    out: Ptr<Handle>,
) -> Result {
    let child = Comm::new(parent.device, config)?;
    let formed = (|| {
        let own = [
            &[color as u64, key as u64],
            &Member::of(&child)?.words()[..],
        ]
        .concat();
        let agreed: Vec<u64> = ranks.iter().map(|&rank| rank as u64).collect();
        let mut offers = parent.exchange(ranks, tag("derive", &agreed), &own)?;
        if color == NO_COLOR {
            return Ok(false);
        }
        offers.retain(|offer| offer[0] == own[0]);
        offers.sort_by_key(|offer| offer[1] as i32);
        let rank = offers.iter().position(|offer| *offer == own).unwrap();
        child.set_members(
            rank,
            offers
                .iter()
                .map(|offer| Member::from_words(&offer[2..]))
                .collect(),
        );
        Ok(true)
    })();
    if formed != Ok(true) {
        child.release();
        return formed.map(drop);
    }
    out.set(COMMS.add(child.clone()));
    record_failure(&child, cancel::fail_if_planned(parent))
        .inspect_err(|_| parent.state().failed_child = Some(child.clone()))
}

pub extern "C" fn ncclCommSplit(
    parent: Handle,
    color: i32,
    key: i32,
    out: Ptr<Handle>,
    config: Ptr<ncclConfig_t>,
) -> Status {
    hide_progress(grouped_call("ncclCommSplit", || {
        let parent = Claim::ready(parent)?;
        require(color >= NO_COLOR, "the colour is negative")?;
        let config = Config::new(Some(config), Some(parent.config))?;
        out.set(0);
        group::defer(parent, move |parent| {
            derive(
                parent,
                &Vec::from_iter(0..parent.size()),
                [color, key],
                config,
                out,
            )
        });
        Ok(())
    }))
}

pub extern "C" fn ncclCommShrink(
    parent: Handle,
    excluded: Ptr<i32>,
    count: i32,
    out: Ptr<Handle>,
    config: Ptr<ncclConfig_t>,
    flags: i32,
) -> Status {
    hide_progress(grouped_call("ncclCommShrink", || {
        let parent = Claim::ready(parent)?;
        require(
            count > 0 && !excluded.is_null(),
            "the list of excluded ranks is empty",
        )?;
        let mut sorted = excluded.read(count as usize);
        sorted.sort_unstable();
        excluded.write(&sorted);
        let ranks: Vec<usize> = (0..parent.size())
            .filter(|&rank| !sorted.contains(&(rank as i32)))
            .collect();
        if ranks.len() + sorted.len() != parent.size() {
            violation!("ncclCommShrink was given a rank twice, or one out of range: {sorted:?}");
        }
        require(
            ranks.contains(&parent.rank()),
            "an excluded rank called ncclCommShrink",
        )?;
        let config = Config::new(Some(config), Some(parent.config))?;
        out.set(0);
        if flags & SHRINK_ABORT != 0 {
            lifecycle::cancel_kernels(&parent);
        }
        group::defer(parent, move |parent| {
            if parent.has_dead_network_peer() {
                return refuse(
                    Status::remote_error(),
                    "a peer's process closed its connection",
                );
            }
            derive(parent, &ranks, [0, 0], config, out)
        });
        Ok(())
    }))
}

pub extern "C" fn ncclCommGetUniqueId(comm: Handle, out: Ptr<UniqueId>) -> Status {
    call("ncclCommGetUniqueId", || {
        let _comm = Claim::ready(comm)?;
        rendezvous::new_id().map(|id| out.set(id))
    })
}

pub extern "C" fn ncclCommGrow(
    parent: Handle,
    size: i32,
    id: Ptr<UniqueId>,
    rank: i32,
    out: Ptr<Handle>,
    config: Ptr<ncclConfig_t>,
) -> Status {
    hide_progress(grouped_call("ncclCommGrow", || {
        if parent == 0 {
            require(!id.is_null(), "a new rank needs the unique id")?;
            return init_here(out, Some(config), id.get(), rank, size);
        }
        let parent = Claim::ready(parent)?;
        require(rank == -1, "an existing rank must pass rank -1")?;
        require(
            size > parent.size() as i32,
            "the communicator must get larger",
        )?;
        let id = if id.is_null() {
            Vec::new()
        } else {
            to_words(&id.get().0)
        };
        let child = Comm::new(
            parent.device,
            Config::new(Some(config), Some(parent.config))?,
        )?;
        out.set(COMMS.add(child.clone()));
        let parent = Arc::clone(&parent);
        child.state().parent = Some(parent.clone());
        group::defer(Claim::new(child), move |child| {
            let joined = parent.all_gather("grow", &id).and_then(|ids| {
                let Some(id) = ids.iter().find(|id| !id.is_empty()) else {
                    return refuse(
                        Status::INVALID_ARGUMENT,
                        "no existing rank passed the unique id",
                    );
                };
                let id = UniqueId(to_bytes(id).try_into().unwrap());
                rendezvous::meet(child, id, parent.rank(), size as usize)
            });
            child.state().parent = None;
            record_failure(child, joined)
        });
        Ok(())
    }))
}
