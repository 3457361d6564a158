//! One allocation of each kind, from which programs take their buffers, since allocating is slow.

use std::sync::Arc;

use nccl::cudarc::driver::{CudaSlice, CudaStream, CudaViewMut, DevicePtr, DeviceSlice};
use nccl::{Comm, CommBuffer, GraphBuffers, MemoryKind};
use nccl_harness::Result;
use nccl_harness::fixture::Team;

use super::foreign::ForeignArena;
use super::layout::ArenaLayout;
use super::program::Program;
use super::step::{BufferKind, KINDS};

/// The first of `KINDS`, in a shape that a graph can own.
pub type Owned = (CudaSlice<u8>, Vec<CommBuffer<u8>>);

/// The rest of `KINDS`. A kind that no program uses has none.
pub type Foreign = [Option<ForeignArena>; 3];

/// Arenas that are large enough for each of `programs`.
pub fn allocate(team: &Team, comm: &Comm, programs: &[Program]) -> Result<(Owned, Foreign)> {
    // Windows have one length on all ranks, and the first two ranks stand for all.
    let mut layouts = Vec::new();
    for rank in 0..comm.size().min(2) {
        let layout = |program| ArenaLayout::new(program, rank, comm.size());
        layouts.extend(programs.iter().map(layout));
    }
    let lens = KINDS.map(|kind| {
        let ends = layouts.iter().map(|layout| layout.ends[kind as usize]);
        ends.fold(0, usize::max)
    });
    let len = |kind: BufferKind| lens[kind as usize];
    let owned = |len, kind| {
        let kind = if len > 0 { kind } else { MemoryKind::Plain };
        team.together(comm, || comm.alloc(usize::max(len, 1), kind))
    };
    let foreign = |len, kind| {
        (len > 0)
            .then(|| ForeignArena::new(team, comm, len, kind))
            .transpose()
    };

    use BufferKind::*;
    let slice = team.together(comm, || Ok(comm.stream().alloc_zeros(len(Slice).max(1))?))?;
    let buffers = vec![
        owned(len(Plain), MemoryKind::Plain)?,
        owned(len(Registered), MemoryKind::Registered)?,
        owned(len(Window), MemoryKind::Window)?,
    ];
    let foreign = [
        foreign(len(Foreign), None)?,
        foreign(len(ForeignRegistered), Some(MemoryKind::Registered))?,
        foreign(len(ForeignWindow), Some(MemoryKind::Window))?,
    ];
    Ok(((slice, buffers), foreign))
}

/// An arena, as a program reaches it.
pub enum Arena<'v> {
    View(CudaViewMut<'v, u8>),
    Foreign(&'v ForeignArena),
    Unused,
}

/// In the order of `KINDS`.
pub fn in_order<'v>(
    views: <Owned as GraphBuffers>::ViewsMut<'v>,
    foreign: &'v Foreign,
) -> Vec<Arena<'v>> {
    let (slice, rest) = views;
    let foreign =
        (foreign.iter()).map(|arena| arena.as_ref().map_or(Arena::Unused, Arena::Foreign));
    let owned = [slice].into_iter().chain(rest).map(Arena::View);
    owned.chain(foreign).collect()
}

impl Arena<'_> {
    pub fn address(&self) -> u64 {
        match self {
            Self::View(view) => view.device_ptr(view.stream()).0,
            Self::Foreign(arena) => arena.address(),
            Self::Unused => 0,
        }
    }

    pub fn upload(&mut self, bytes: &[u8], stream: &Arc<CudaStream>) -> Result {
        match self {
            _ if bytes.is_empty() => Ok(()),
            Self::View(view) => Ok(stream.memcpy_htod(bytes, &mut view.slice_mut(..bytes.len()))?),
            Self::Foreign(arena) => arena.upload(bytes, stream),
            Self::Unused => unreachable!("a program uses it"),
        }
    }

    pub fn download(&self, len: usize, stream: &Arc<CudaStream>) -> Result<Vec<u8>> {
        match self {
            _ if len == 0 => Ok(Vec::new()),
            Self::View(view) => Ok(stream.clone_dtoh(&view.slice(..len))?),
            Self::Foreign(arena) => arena.download(len, stream),
            Self::Unused => unreachable!("a program uses it"),
        }
    }
}
