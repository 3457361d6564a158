//! NCCL's faults that give wrong data, on the versions at either side of each, and their cures.

use std::ffi::{CStr, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use cudarc::driver::{LaunchConfig, PushKernelArg, result, sys};
use cudarc::nvrtc::Ptx;
use nccl_harness::{Layout, Rank, Result, Suite, why};
use nccl_sys::*;

use crate::by_version::{FINE, expect};
use crate::raw::{F32, Raw, allocate, at, nccl};
use crate::results::capture;

const BYTES: usize = 64 << 10;
const SUM: ncclRedOp_t = ncclRedOp_t::ncclSum;
const F16: ncclDataType_t = ncclDataType_t::ncclFloat16;
const U8: ncclDataType_t = ncclDataType_t::ncclUint8;

const LL128: Option<&str> = Some("not aligned to 16 bytes");
const RELAXED: Option<&str> = Some("relaxed ordering");
const COLLNET: Option<&str> = Some("CollNet");
const TAIL: Option<&str> = Some("on one rank scales only");
const PERMUTED: Option<&str> = Some("NVLS permutes");
const SEGMENT: Option<&str> = Some("peers have not mapped");
const ALIGNMENT: Option<&str> = Some("not aligned to 4 bytes");
const RANGES: Option<&str> = Some("wrong ranges");
const EARLY: Option<&str> = Some("does not wait for the kernel");
const PUT: Option<&str> = Some("starts inside its allocation");
const SIGNALS: Option<&str> = Some("copy engines' window to different multicast offsets");

type Program = fn(&Raw, usize) -> Result;

fn plain() -> *mut c_void {
    unsafe { result::malloc_sync(BYTES) }.unwrap() as _
}

fn window_with(raw: &Raw, flags: i32) -> *mut c_void {
    let start = allocate(BYTES);
    raw.window(start, BYTES, flags);
    start
}

fn window(raw: &Raw) -> *mut c_void {
    window_with(raw, NCCL_WIN_COLL_SYMMETRIC)
}

fn shift(start: *mut c_void, bytes: usize) -> *mut c_void {
    start.wrapping_byte_add(bytes)
}

/// Of four `f16`s.
fn sum(raw: &Raw, from: *mut c_void, to: *mut c_void) -> Result {
    nccl!(ncclAllReduce(from, to, 4, F16, SUM, raw.comm, raw.cu()));
    Ok(())
}

fn gather(raw: &Raw, from: *mut c_void, to: *mut c_void, bytes: usize) -> Result {
    nccl!(ncclAllGather(from, to, bytes, U8, raw.comm, raw.cu()));
    Ok(())
}

fn scatter_sums(raw: &Raw, from: *mut c_void, to: *mut c_void, count: usize) -> Result {
    let (comm, stream) = (raw.comm, raw.cu());
    nccl!(ncclReduceScatter(from, to, count, F16, SUM, comm, stream));
    Ok(())
}

fn double(raw: &Raw, count: usize) -> Result {
    let (mut operator, mut factor, buffer) = (SUM, 2.0_f32, plain());
    let (factor, comm) = ((&raw mut factor).cast(), raw.comm);
    let on_host = ncclScalarResidence_t::ncclScalarHostImmediate;
    nccl!(ncclRedOpCreatePreMulSum(
        &mut operator,
        factor,
        F32,
        on_host,
        comm
    ));
    nccl!(ncclAllReduce(
        buffer,
        buffer,
        count,
        F32,
        operator,
        comm,
        raw.cu()
    ));
    Ok(())
}

/// A child in which the parent's rank `r` has the key `keys[r]`.
fn reordered(raw: &Raw, rank: usize, keys: [i32; 3]) -> ManuallyDrop<Raw> {
    let mut child = null_mut();
    nccl!(ncclCommSplit?(
        raw.comm,
        0,
        keys[rank],
        &mut child,
        null_mut()
    ));
    ManuallyDrop::new(raw.with(child))
}

/// Devices 0 and 1 share a switch, and device 2 comes between them.
fn interleaved(raw: &Raw, rank: usize) -> ManuallyDrop<Raw> {
    reordered(raw, rank, [0, 2, 1])
}

fn gather_among(raw: &Raw, selection: &CStr) -> Result {
    let config = ncclCollConfig_t {
        algSelection: selection.as_ptr(),
        ..NCCL_COLLCONFIG_INITIALIZER
    };
    let (from, to) = (plain(), plain());
    nccl!(ncclAllGatherConfig?(
        from,
        to,
        8,
        U8,
        raw.comm,
        raw.cu(),
        &config
    ));
    Ok(())
}

/// Sums at each of `offsets`, in a registered range of two segments.
fn sums_in_segments(raw: &Raw, offsets: [usize; 2]) -> Result {
    let start = allocate(BYTES);
    nccl_emulator::split_into_segments(start as u64, (BYTES / 2).try_into()?);
    raw.register(start, BYTES);
    (offsets.map(|at| shift(start, at)).into_iter()).try_for_each(|at| sum(raw, at, at))
}

fn grouped_sums(raw: &Raw) -> Result {
    let buffers = [window(raw), window(raw)];
    nccl!(ncclGroupStart());
    buffers.into_iter().try_for_each(|at| sum(raw, at, at))?;
    nccl!(ncclGroupEnd());
    Ok(())
}

/// The second sum reads what the first wrote.
fn two_sums(raw: &Raw, buffer: *mut c_void, between: impl Fn() -> Result) -> Result {
    sum(raw, buffer, buffer)?;
    between()?;
    sum(raw, buffer, buffer)
}

fn launch(raw: &Raw, kernel: &str) -> Result {
    let module = raw.stream.context().load_module(Ptx::from_src(""))?;
    let kernel = module.load_function(kernel)?;
    unsafe { (raw.stream.launch_builder(&kernel)).launch(LaunchConfig::for_num_elems(1)) }?;
    Ok(())
}

fn sum_after_own_kernel(raw: &Raw, is_captured: bool) -> Result {
    nccl_emulator::model("fill", |launch| {
        let output = launch.output::<u8>(0, 8);
        move || output.update(|bytes| bytes.fill(0))
    });
    let (buffer, module) = (
        window(raw),
        raw.stream.context().load_module(Ptx::from_src(""))?,
    );
    let (kernel, address) = (module.load_function("fill")?, buffer as u64);
    let calls = || {
        let mut fill = raw.stream.launch_builder(&kernel);
        unsafe { fill.arg(&address).launch(LaunchConfig::for_num_elems(1)) }.unwrap();
        sum(raw, buffer, buffer).unwrap();
    };
    match is_captured {
        true => capture(&raw.stream, calls)?.launch()?,
        false => calls(),
    }
    Ok(())
}

/// Each of two ranks puts a byte from a window that starts `offset` into its allocation.
fn put(raw: &Raw, rank: usize, offset: usize) -> Result {
    let from = shift(allocate(2 * BYTES), offset);
    raw.window(from, BYTES, NCCL_WIN_COLL_SYMMETRIC);
    let to = raw.window(allocate(BYTES), BYTES, NCCL_WIN_COLL_SYMMETRIC);
    let (peer, comm, stream) = (1 - rank as i32, raw.comm, raw.cu());
    nccl!(ncclPutSignal?(
        from, 1, U8, peer, to, 0, 0, 0, 0, comm, stream
    ));
    Ok(())
}

/// The first all-gather in a window, after some ranks have deregistered an older one.
fn gather_after_a_drop(raw: &Raw, drops: bool) -> Result {
    let old = raw.window(allocate(BYTES), BYTES, NCCL_WIN_COLL_SYMMETRIC);
    let (from, to) = (window(raw), window(raw));
    if drops {
        nccl!(ncclCommWindowDeregister?(raw.comm, old));
    }
    gather(raw, from, to, 8)
}

/// What a cure asks about a pointer, also during a capture.
fn the_driver_tells_allocators_apart(rank: &mut Rank) -> Result {
    let raw = rank.cached(Raw::new)?;
    let (pooled, legacy, mapped) = (raw.stream.alloc_zeros::<u8>(8)?, plain(), allocate(BYTES));
    let retains = |address| {
        let mut handle = 0;
        let retained = unsafe { sys::cuMemRetainAllocationHandle(&mut handle, address) }.result();
        retained
            .and_then(|()| unsafe { sys::cuMemRelease(handle) }.result())
            .is_ok()
    };
    let is_legacy = |address| {
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
        let mut answer = 0;
        let out = (&raw mut answer).cast();
        unsafe { sys::cuPointerGetAttribute(out, attribute, address as u64) }
            .result()
            .unwrap();
        answer == 1_i32
    };
    let addresses = [at(&pooled), legacy, shift(mapped, 8)];
    capture(&raw.stream, || {
        assert_eq!(addresses.map(retains), [false, false, true]);
        assert_eq!(addresses.map(is_legacy), [false, true, false]);
    })?;
    let (mut base, mut len, start) = (0, 0, mapped as u64);
    nccl_emulator::split_into_segments(start, 4096.try_into()?);
    unsafe { sys::cuMemGetAddressRange_v2(&mut base, &mut len, start + 5000) }.result()?;
    assert_eq!((base, len), (start + 4096, 4096));
    Ok(())
}

#[rustfmt::skip]
pub fn register(suite: &mut Suite) {
    (suite.case("known_faults::the_driver_tells_allocators_apart", the_driver_tells_allocators_apart))
        .emulator_only(why::TESTS_THE_EMULATOR)
        .on("p1");
    let mut add = |name, layout: &Layout, program: Program, reports| {
        let run = move |rank: &mut Rank| {
            // Never destroyed, which spares the deregistration.
            let raw = ManuallyDrop::new(Raw::new(rank)?);
            program(&raw, rank.rank())?;
            Ok(raw.stream.synchronize()?)
        };
        expect(suite, (format!("known_faults::{name}"), layout), run, reports);
    };
    let with = |layout: &Layout, name, value| layout.clone().env(name, value);
    let (one, two) = (&Layout::processes(1), &Layout::processes(2));
    let hosts = &with(two, "NCCL_HOSTID", "host-{rank}");

    let odd_source: Program = |raw, _| sum(raw, shift(plain(), 8), plain());
    add("ll128", two, odd_source, &[("2.12.10", LL128), ("2.15.1", LL128), ("2.15.5", FINE)]);
    add("ll128_turned_off", &with(two, "NCCL_PROTO", "^LL128"), odd_source, &[("2.15.1", FINE)]);
    add("ll128_in_a_ring", &with(two, "NCCL_ALGO", "Ring"), odd_source, &[("2.15.1", FINE)]);
    add("ll128_destination", two, |raw, _| sum(raw, plain(), shift(plain(), 8)), &[("2.15.1", FINE)]);

    let (plain_sum, cards): (Program, _) = (|raw, _| sum(raw, plain(), plain()), &with(hosts, "NCCL_IB_DISABLE", "0"));
    add("relaxed_ordering", cards, plain_sum, &[("2.17.1", FINE), ("2.18.1", RELAXED), ("2.18.3", FINE)]);
    add("strict_ordering", &with(cards, "NCCL_IB_PCI_RELAXED_ORDERING", "0"), plain_sum, &[("2.18.1", FINE)]);
    add("strict_ordering_too_late", cards, |raw, _| {
        unsafe { std::env::set_var("NCCL_IB_PCI_RELAXED_ORDERING", "0") };
        assert!(!unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_null());
        sum(raw, plain(), plain())
    }, &[("2.18.1", RELAXED)]);
    add("relaxed_ordering_on_one_host", &with(two, "NCCL_IB_DISABLE", "0"), plain_sum, &[("2.18.1", FINE)]);
    add("collnet", &with(hosts, "NCCL_COLLNET_ENABLE", "1"), plain_sum, &[("2.18.1", COLLNET), ("2.18.3", FINE)]);

    add("one_rank_tail", one, |raw, _| double(raw, 4097), &[("2.18.6", FINE), ("2.19.1", TAIL), ("2.29.3", TAIL), ("2.29.7", FINE)]);
    add("one_rank_other_counts", one, |raw, _| [1, 4096, 4098, 12288].into_iter().try_for_each(|count| double(raw, count)), &[("2.28.3", FINE)]);

    let (three, nvls) = (&Layout::processes(3), &with(&Layout::processes(3), "NCCL_NVLS_ENABLE", "1"));
    let gather_interleaved: Program = |raw, rank| gather(&interleaved(raw, rank), plain(), plain(), 8);
    add("nvls_all_gather", nvls, gather_interleaved, &[("2.18.6", FINE), ("2.19.1", PERMUTED), ("2.32.7", PERMUTED)]);
    add("nvls_reduce_scatter", nvls, |raw, rank| scatter_sums(&interleaved(raw, rank), plain(), plain(), 8), &[("2.32.7", PERMUTED)]);
    add("nvls_in_order", nvls, |raw, _| gather(raw, plain(), plain(), 8), &[("2.21.5", FINE), ("2.32.7", FINE)]);
    add("nvls_reversed", nvls, |raw, rank| gather(&reordered(raw, rank, [2, 1, 0]), plain(), plain(), 8), &[("2.21.5", PERMUTED), ("2.22.3", FINE)]);
    add("nvls_absent", three, gather_interleaved, &[("2.32.7", FINE)]);
    add("nvls_not_listed", &with(nvls, "NCCL_ALGO", "ring,nvls;allgather:^nvls"), gather_interleaved, &[("2.32.7", FINE)]);
    add("nvls_excluded_by_the_call", nvls, |raw, rank| gather_among(&interleaved(raw, rank), c"^NVLS"), &[("2.32.7", FINE)]);
    add("nvls_left_by_the_call", nvls, |raw, rank| gather_among(&interleaved(raw, rank), c"^PAT"), &[("2.32.7", PERMUTED)]);

    add("two_segments", two, |raw, _| sums_in_segments(raw, [0, BYTES / 2]), &[("2.22.3", FINE), ("2.23.4", SEGMENT), ("2.31.2", SEGMENT), ("2.32.3", FINE)]);
    add("one_segment", two, |raw, _| sums_in_segments(raw, [0, 64]), &[("2.30.7", FINE)]);

    add("window_source", two, |raw, _| sum(raw, shift(window(raw), 2), window(raw)), &[("2.27.3", ALIGNMENT), ("2.29.7", ALIGNMENT), ("2.30.3", FINE)]);
    add("window_destination", two, |raw, _| sum(raw, window(raw), shift(window(raw), 2)), &[("2.29.7", FINE)]);
    add("window_parts", two, |raw, _| scatter_sums(raw, window(raw), window(raw), 3), &[("2.27.7", ALIGNMENT), ("2.30.3", FINE)]);
    add("plain_source_into_a_window", two, |raw, _| gather(raw, shift(plain(), 1), window(raw), 8), &[("2.28.9", FINE), ("2.29.2", ALIGNMENT)]);
    add("bare_windows", two, |raw, _| two_sums(raw, shift(window_with(raw, 0), 2), || Ok(())), &[("2.27.7", FINE), ("2.28.3", FINE), ("2.29.2", FINE)]);
    let odd_source: Program = |raw, _| sum(raw, shift(plain(), 2), plain());
    add("no_window_needed", &with(two, "NCCL_SYM_NOWIN_ENABLE", "1"), odd_source, &[("2.28.9", FINE), ("2.29.2", ALIGNMENT)]);
    add("a_forced_kernel", &with(two, "NCCL_SYM_KERNEL", "AllReduce_AGxLL_R"), odd_source, &[("2.28.9", FINE), ("2.29.2", ALIGNMENT)]);

    add("window_group", two, |raw, _| grouped_sums(raw), &[("2.27.7", FINE), ("2.28.3", RANGES), ("2.28.7", FINE)]);
    add("window_size", two, |raw, _| gather(raw, window(raw), window(raw), 4100), &[("2.27.7", FINE), ("2.28.3", RANGES), ("2.28.7", FINE)]);

    add("window_after_a_collective", two, |raw, _| two_sums(raw, window(raw), || Ok(())), &[("2.27.7", FINE), ("2.28.3", EARLY), ("2.30.4", EARLY), ("2.30.7", FINE)]);
    add("window_after_a_kernel", two, |raw, _| sum_after_own_kernel(raw, false), &[("2.30.4", EARLY), ("2.30.7", FINE)]);
    add("window_after_a_kernel_in_a_graph", two, |raw, _| sum_after_own_kernel(raw, true), &[("2.30.4", EARLY)]);
    add("window_after_an_empty_kernel", two, |raw, _| two_sums(raw, window(raw), || launch(raw, "nccl_rs_empty")), &[("2.30.4", FINE)]);
    add("window_after_a_wait", two, |raw, _| two_sums(raw, window(raw), || Ok(raw.stream.synchronize()?)), &[("2.30.4", FINE)]);

    add("put_from_an_inner_window", hosts, |raw, rank| put(raw, rank, 4096), &[("2.29.2", PUT), ("2.30.7", PUT), ("2.31.2", FINE)]);
    add("put_from_a_whole_window", hosts, |raw, rank| put(raw, rank, 0), &[("2.30.7", FINE)]);
    add("put_on_one_host", two, |raw, rank| put(raw, rank, 4096), &[("2.30.7", FINE)]);

    let engines = &with(&with(two, "NCCL_NVLS_ENABLE", "1"), "NCCL_CTA_POLICY", "2");
    add("uneven_drops", engines, |raw, rank| gather_after_a_drop(raw, rank == 0), &[("2.27.7", FINE), ("2.28.3", SIGNALS), ("2.32.7", SIGNALS)]);
    add("even_drops", engines, |raw, _| gather_after_a_drop(raw, true), &[("2.32.7", FINE)]);
}
