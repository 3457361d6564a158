//! Multi-GPU collectives: NVIDIA's NCCL behind a safe API over [cudarc] buffers.
//!
//! ```
//! use nccl::ReduceOp;
//!
//! fn main() -> nccl::Result<()> {
//! #   nccl_emulator::install(2).unwrap();
//!     // Starts a process for each GPU, or joins those of mpirun, srun or torchrun.
//!     nccl::spawn_processes(|comm| {
//!         let stream = comm.stream();
//!         let mut x = stream.clone_htod(&[1.0_f32; 1024])?;
//!         comm.all_reduce_in_place(&mut x, ReduceOp::Sum)?;
//!         comm.synchronize()?;
//!         assert_eq!(stream.clone_dtoh(&x)?, [comm.size() as f32; 1024]);
//!         Ok(())
//!     })
//! }
//! ```
//!
//! [`spawn_threads`] starts threads instead, and [`Comm::from_env`] only joins a launcher.
//!
//! In the other examples, `comm` is each rank's [`Comm`]. There are two ranks unless an example says
//! otherwise, so `[a, b][comm.rank()]` is `a` on rank 0 and `b` on rank 1. The examples run as tests on
//! `nccl-emulator`, which needs no GPU.
//!
//! # What safety assumes
//!
//! Safe code cannot cause undefined behaviour here, given these things that it cannot check:
//!
//! - **Ranks make matching calls**, in one order: the same operation, count, type, operator and
//!   root, on the same kind of memory at the same offsets, and a receive of the same size for each
//!   send, on the same side of any gather, scatter, all-to-all or reproducible sum. A message may
//!   join any kinds of memory, unless one end uses [`Comm::zero_copy`]. A wait gives
//!   [`Error::Mismatch`] for calls that differ. Between hosts, and in the first call of a kind, they
//!   can overwrite a peer's device memory first. `NCCL_RS_CHECK=1` refuses such collectives in time.
//! - **Ranks that a wait cannot ask do not abort, and make matching calls.** Those are ranks of
//!   another binding, and the peers after [`Comm::from_raw`]. [`Comm::confirms_waits`] tells whether
//!   there are any.
//! - **After a failure, ranks in one process all abort or revoke before any frees its buffers** or
//!   drops its communicator. Until then a rank's kernel may still write to its neighbours' memory.
//! - **No other code holds an NCCL group open on the calling thread**, as
//!   `cudarc::nccl::group_start` does, or begins to capture a stream while a call uses it. No
//!   call is given a buffer whose stream, or last use, is in a capture that the call is not in.
//! - **cudarc's own calls and frees are sound.** It remembers only a buffer's last reader, has one
//!   pair of events for all views of an allocation, and takes the per-thread stream of all threads
//!   for one. It orders a free only while it tracks events and has no error parked. So finish your
//!   own work before you drop a context's last extra stream, and drop a `CudaSlice` from the default
//!   stream of a context that *you* made with that context current. The streams that this crate
//!   makes, and its own buffer types, need no such care.
#![deny(unsafe_code)]

cfg_if::cfg_if! {
    if #[cfg(not(target_os = "linux"))] {
        compile_error!(
            "`nccl` needs Linux, as NCCL does. In a program that also builds for other systems, list \
             it under [target.'cfg(target_os = \"linux\")'.dependencies]"
        );
    } else {
        mod comm;
        mod control;
        mod create;
        mod diagnostics;
        mod enqueue;
        mod experts;
        mod feature;
        mod ffi;
        mod fusion;
        mod graph;
        mod host;
        pub mod launch;
        mod memory;
        mod net;
        mod operations;
        mod os;
        mod peer;
        mod scratch;
        mod spawn;
        mod state;
        mod supervise;
        mod types;
        mod workarounds;

        pub use cudarc;
        pub use nccl_sys as sys;
        pub use nccl_sys::Version;

        pub use comm::{
            AbortHandle, Comm, CommBuilder, CtaPolicy, GraphUsage, Group, HostCftMode, MemoryStats,
            NvlsHostMode, connect, connect_with, group,
        };
        pub use create::Mesh;
        pub use experts::{ExpertShape, Experts, ExpertsMut, Grouped, Received};
        pub use ffi::cuda::device_count;
        pub use ffi::nccl::version;
        pub use fusion::Bucket;
        pub use graph::{Graph, GraphBuffers, Recorder, SharedBuffers, SharedBuffersGuard};
        pub use memory::{CommBuffer, MemoryKind, RegisteredMemory};
        pub use operations::{
            AllGather, AllGatherUneven, AllReduce, AllToAll, AllToAllUneven, Barrier,
            Broadcast, Gather, Operation, RecvFrom, Reduce, ReduceScatter, ReduceScatterUneven, Scatter,
            SendRecv, SendTo,
        };
        pub use peer::AllReduceAddRmsNorm;
        pub use spawn::{spawn_processes, spawn_threads};
        pub use state::settings::Watchdog;
        pub use supervise::completion::Completion;
        pub use types::buffer::{Buffer, BufferMut, Source, Target};
        pub use types::element::{DataType, Element};
        pub use types::error::{Error, Origin, Result};
        pub use types::paths::{AllReducePath, AllReducePaths, PartPaths};
        pub use types::raw_buffer::{RawBuffer, TypedRawBuffer, Untyped};
        pub use types::reduction::{PreMulSum, ReduceOp, Reduction};
        pub use types::unique_id::UniqueId;
    }
}
