//! Calling the C loops, on the communicator, stream and buffers that the Rust side uses.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null, null_mut};
use std::rc::Rc;

use cudarc::driver::{CudaEvent, CudaSlice, CudaView, DevicePtr, result, sys};
use half::bf16;
use nccl::Comm;

use crate::Result;

type Pointer = *const c_void;

const MARKERS: usize = 256;

#[repr(C)]
struct Markers {
    events: [sys::CUevent; MARKERS],
    used: Cell<usize>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Rank {
    handles: [Pointer; 4],
    markers: *const Markers,
    nccl: [Pointer; 8],
    driver: [Pointer; 13],
}

#[link(name = "baseline", kind = "static")]
unsafe extern "C" {
    fn c_all_reduce(r: &Rank, src: u64, dst: u64, count: usize, times: usize) -> c_int;
    fn c_tracked(
        r: &Rank,
        buf: u64,
        count: usize,
        read: sys::CUevent,
        written: sys::CUevent,
        times: usize,
    ) -> c_int;
    fn c_broadcast(r: &Rank, buf: u64, count: usize, times: usize) -> c_int;
    fn c_group(r: &Rank, bufs: *const u64, counts: *const usize, n: usize, times: usize) -> c_int;
    fn c_packed(
        r: &Rank,
        bufs: *const u64,
        counts: *const usize,
        n: usize,
        scratch: u64,
        times: usize,
    ) -> c_int;
    fn c_sum_rows(r: &Rank, rows: &Rows, times: usize) -> c_int;
    fn c_collective(
        r: &Rank,
        which: Collective,
        src: u64,
        dst: u64,
        count: usize,
        times: usize,
    ) -> c_int;
    fn c_gather_tokens(r: &Rank, tokens: &Tokens, times: usize) -> c_int;
    fn c_send_tokens(r: &Rank, tokens: &Tokens, counts: u64, ranks: c_int, times: usize) -> c_int;
    fn c_begin_capture(r: &Rank) -> c_int;
    fn c_end_capture(r: &Rank, out: &mut sys::CUgraphExec) -> c_int;
    fn c_replay(r: &Rank, executable: sys::CUgraphExec, times: usize) -> c_int;
}

/// A buffer as C sees it.
#[derive(Clone, Copy)]
pub struct Span {
    address: u64,
    count: usize,
}

impl Span {
    /// # Safety
    /// The buffer outlives the work that is launched with this value, and all its other uses are
    /// on the same stream.
    pub unsafe fn of(view: &CudaView<'_, f32>) -> Self {
        Self {
            address: address(view),
            count: view.len(),
        }
    }
}

/// A sum in place and its norm, as C sees them.
#[repr(C)]
pub struct Rows {
    /// `x`, the residual and the weight.
    addresses: [u64; 3],
    rows: usize,
    row_len: u32,
    eps: f32,
}

impl Rows {
    pub const EPS: f32 = 1e-5;

    /// `views` are `x`, a residual as long, and a weight that divides it.
    ///
    /// # Safety
    /// As [`Span::of`].
    pub unsafe fn of(views: [CudaView<'_, bf16>; 3]) -> Self {
        let row_len = views[2].len();
        Self {
            addresses: views.each_ref().map(address),
            rows: views[0].len() / row_len,
            row_len: row_len as u32,
            eps: Self::EPS,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
}

/// As in baseline.c.
#[repr(C)]
pub struct Tokens {
    pub addresses: [u64; 6],
    pub count: usize,
    pub hidden: usize,
    pub top_k: usize,
}

pub fn address<T>(view: &CudaView<'_, T>) -> u64 {
    view.device_ptr(cudarc::driver::DeviceSlice::stream(view)).0
}

/// Several buffers as C sees them.
pub struct Spans {
    addresses: Vec<u64>,
    counts: Vec<usize>,
}

impl Spans {
    /// # Safety
    /// As [`Span::of`].
    pub unsafe fn of(buffers: &[CudaSlice<f32>]) -> Self {
        // SAFETY: the contract is the same.
        let spans = buffers
            .iter()
            .map(|buffer| unsafe { Span::of(&buffer.as_view()) });
        let (addresses, counts) = spans.map(|span| (span.address, span.count)).unzip();
        Self { addresses, counts }
    }
}

/// Only this thread uses the communicator, and none of its waits is running while C is.
pub struct Baseline<'c> {
    rank: Rank,
    comm: &'c Comm,
    markers: Rc<Markers>,
    /// The markers' events, and then a tracked buffer's two.
    events: Rc<[CudaEvent]>,
}

impl<'c> Baseline<'c> {
    pub fn new(comm: &'c Comm) -> Result<Self> {
        const PACK: &str = concat!(include_str!("../../nccl/src/fusion/pack.ptx"), "\0");
        const NORM: &str = concat!(include_str!("../../nccl/src/peer/kernels/local.ptx"), "\0");
        const DRIVER: [&str; 13] = [
            "cuStreamBeginCapture_v2",
            "cuStreamEndCapture",
            "cuGraphInstantiateWithFlags",
            "cuGraphDestroy",
            "cuGraphLaunch",
            "cuLaunchKernel",
            "cuEventRecord",
            "cuEventQuery",
            "cuStreamWaitEvent",
            "cuStreamIsCapturing",
            "cuCtxGetCurrent",
            "cuMemcpyDtoHAsync_v2",
            "cuStreamSynchronize",
        ];
        let (api, mut driver) = (nccl::sys::load()?.api(), [null(); 13]);
        comm.stream().context().bind_to_thread()?;
        // SAFETY: cudarc keeps the driver loaded, only addresses are read, and the PTX ends with a NUL.
        let (pack, norm) = unsafe {
            for (function, name) in driver.iter_mut().zip(DRIVER) {
                *function = *sys::culib().get::<Pointer>(name)?;
            }
            let load = |ptx: &str, name: &CStr| {
                result::module::get_function(
                    result::module::load_data(ptx.as_ptr().cast())?,
                    name.into(),
                )
            };
            (
                load(PACK, c"nccl_rs_pack")?,
                load(NORM, c"nccl_rs_norm_bf16")?,
            )
        };
        let rank = Rank {
            handles: [
                comm.as_raw() as _,
                comm.stream().cu_stream() as _,
                pack as _,
                norm as _,
            ],
            nccl: [
                api.ncclAllReduce as _,
                api.ncclBroadcast as _,
                api.ncclGroupStart as _,
                api.ncclGroupEnd as _,
                api.ncclAllGather as _,
                api.ncclReduceScatter as _,
                api.ncclSend as _,
                api.ncclRecv as _,
            ],
            markers: null(),
            driver,
        };
        let events = (0..MARKERS + 2).map(|_| comm.stream().context().new_event(None));
        let events = events.collect::<std::result::Result<Rc<[_]>, _>>()?;
        let markers = Rc::new(Markers {
            events: std::array::from_fn(|index| events[index].cu_event()),
            used: Cell::new(0),
        });
        Ok(Self {
            rank,
            comm,
            markers,
            events,
        })
    }

    /// The same loops with this crate's checks around each call, and the watchdog's event behind it.
    pub fn watched(&self) -> Self {
        Self {
            rank: Rank {
                markers: Rc::as_ptr(&self.markers),
                ..self.rank
            },
            comm: self.comm,
            markers: Rc::clone(&self.markers),
            events: Rc::clone(&self.events),
        }
    }

    pub fn enqueue_tracked(&self, buf: Span, times: usize) -> Result {
        let [read, written] = [MARKERS, MARKERS + 1].map(|index| self.events[index].cu_event());
        // SAFETY: the memory is valid by `Span::of`'s contract, and this value keeps the events.
        checked(unsafe { c_tracked(&self.rank, buf.address, buf.count, read, written, times) })
    }

    pub fn enqueue_all_reduce(&self, src: Span, dst: Span, times: usize) -> Result {
        assert_eq!(src.count, dst.count);
        // SAFETY: the memory is valid by `Span::of`'s contract.
        checked(unsafe { c_all_reduce(&self.rank, src.address, dst.address, src.count, times) })
    }

    pub fn all_reduce(&self, src: Span, dst: Span, times: usize) -> Result {
        self.enqueue_all_reduce(src, dst, times)?;
        self.wait(0)
    }

    pub fn broadcast(&self, buf: Span, times: usize) -> Result {
        // SAFETY: the memory is valid by `Span::of`'s contract.
        self.wait(unsafe { c_broadcast(&self.rank, buf.address, buf.count, times) })
    }

    pub fn group(&self, Spans { addresses, counts }: &Spans, times: usize) -> Result {
        // SAFETY: the memory is valid by `Span::of`'s contract.
        self.wait(unsafe {
            c_group(
                &self.rank,
                addresses.as_ptr(),
                counts.as_ptr(),
                counts.len(),
                times,
            )
        })
    }

    pub fn packed(
        &self,
        Spans { addresses, counts }: &Spans,
        scratch: Span,
        times: usize,
    ) -> Result {
        assert!(
            counts
                .iter()
                .map(|count| count.next_multiple_of(4))
                .sum::<usize>()
                <= scratch.count
        );
        // SAFETY: the memory is valid by `Span::of`'s contract, and the buffers fit the scratch.
        self.wait(unsafe {
            c_packed(
                &self.rank,
                addresses.as_ptr(),
                counts.as_ptr(),
                counts.len(),
                scratch.address,
                times,
            )
        })
    }

    pub fn enqueue_sum_rows(&self, rows: &Rows, times: usize) -> Result {
        // SAFETY: the memory is valid by `Rows::of`'s contract.
        checked(unsafe { c_sum_rows(&self.rank, rows, times) })
    }

    /// # Safety
    /// As [`Span::of`], and the buffers' lengths suit the collective.
    pub unsafe fn enqueue_collective(
        &self,
        which: Collective,
        [src, dst]: [&CudaView<'_, bf16>; 2],
        times: usize,
    ) -> Result {
        let count = src.len().min(dst.len());
        // SAFETY: the contract is the same.
        checked(unsafe {
            c_collective(&self.rank, which, address(src), address(dst), count, times)
        })
    }

    /// # Safety
    /// The memory has the sizes that baseline.c gives, and is otherwise as for [`Span::of`].
    pub unsafe fn enqueue_gathering(&self, tokens: &Tokens, times: usize) -> Result {
        // SAFETY: the contract is the same.
        checked(unsafe { c_gather_tokens(&self.rank, tokens, times) })
    }

    /// # Safety
    /// As [`enqueue_gathering`](Self::enqueue_gathering). No count is above the tokens'.
    pub unsafe fn send_tokens(
        &self,
        tokens: &Tokens,
        counts: &CudaView<'_, i32>,
        times: usize,
    ) -> Result {
        let ranks = self.comm.size();
        assert!(ranks <= 8 && counts.len() == 2 * ranks);
        // SAFETY: the contract is the same.
        self.wait(unsafe {
            c_send_tokens(&self.rank, tokens, address(counts), ranks as c_int, times)
        })
    }

    /// A graph of what `enqueue` launches.
    pub fn record(&self, enqueue: impl FnOnce(&Self) -> Result) -> Result<Recorded<'_>> {
        let mut executable = null_mut();
        // SAFETY: the stream is alive, and the graph borrows the communicator.
        unsafe {
            checked(c_begin_capture(&self.rank))?;
            enqueue(self)?;
            checked(c_end_capture(&self.rank, &mut executable))?;
        }
        Ok(Recorded(self, executable))
    }

    /// Waits for what has been enqueued.
    pub fn synchronize(&self) -> Result {
        self.wait(0)
    }

    fn wait(&self, status: c_int) -> Result {
        checked(status)?;
        self.comm.stream().synchronize()?;
        self.markers.used.set(0);
        Ok(())
    }
}

pub struct Recorded<'b>(&'b Baseline<'b>, sys::CUgraphExec);

impl Recorded<'_> {
    pub fn replay(&self, times: usize) -> Result {
        // SAFETY: this value owns the graph.
        self.0
            .wait(unsafe { c_replay(&self.0.rank, self.1, times) })
    }
}

impl Drop for Recorded<'_> {
    fn drop(&mut self) {
        // SAFETY: this value owns the graph.
        let _ = unsafe { result::graph::exec_destroy(self.1) };
    }
}

fn checked(status: c_int) -> Result {
    if status == 0 {
        Ok(())
    } else {
        Err("a call in the C loop failed".into())
    }
}
