//! A stream or context that a call cannot use is refused, as other bad input is.

use nccl::cudarc::driver::CudaContext;
use nccl::cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::{AllReduce, Error, ReduceOp::Sum};
use nccl_harness::fixture::{Fixture, UNTOUCHED, assert_fails};
use nccl_harness::{Result, Suite, why};

use crate::bad_input::{PART, refused};
use crate::cases::case;

pub fn register(suite: &mut Suite) {
    case(suite, a_capturing_stream);
    case(suite, a_buffer_or_stream_of_another_device).emulator_only(why::OTHER_MACHINE);
    case(suite, a_context_that_is_not_primary)
        .emulator_only("a second context on the GPU is untried outside the emulator")
        .on("p2");
}

fn a_capturing_stream(fixture: &Fixture) -> Result {
    let (comm, mut buf) = (fixture.comm.on(&fixture.side), fixture.untouched(PART)?);
    fixture.between_barriers(|| {
        fixture
            .side
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let outcomes = [
            ("all_reduce", comm.all_reduce_in_place(&mut buf, Sum)),
            (
                "all_reduce",
                nccl::group(|g| g.add(&comm, AllReduce::in_place(&mut buf, Sum))),
            ),
            ("barrier", comm.barrier()),
            ("synchronize", comm.synchronize()),
            ("all_gather_bytes", comm.all_gather_bytes(b"x").map(drop)),
        ];
        // This fails if a refusal spoiled the capture.
        fixture.side.end_capture(
            CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH,
        )?;
        for (operation, outcome) in outcomes {
            let error = refused(fixture, outcome, operation, "the stream is capturing");
            assert!(matches!(error, Error::Capturing { .. }));
        }
        Ok(())
    })?;
    fixture.assert_untouched(&buf)?;
    fixture.assert_usable(&comm)
}

fn a_buffer_or_stream_of_another_device(fixture: &Fixture) -> Result {
    let (comm, own, spare) = (&fixture.comm, fixture.world.device(), fixture.size());
    let elsewhere = CudaContext::new(spare)?.new_stream()?;
    let (mut far, mut near) = (
        elsewhere.clone_htod(&[UNTOUCHED; PART])?,
        fixture.untouched(PART)?,
    );
    for (name, outcome) in [
        ("src", comm.all_reduce(&far, &mut near, Sum)),
        ("dst", comm.all_reduce(&near, &mut far, Sum)),
        (
            "stream",
            comm.on(&elsewhere).all_reduce_in_place(&mut near, Sum),
        ),
    ] {
        let problem = format!("`{name}` is on GPU {spare} but the communicator is on GPU {own}");
        assert!(matches!(
            refused(fixture, outcome, "all_reduce", &problem),
            Error::WrongDevice { .. }
        ));
    }
    // With both on another GPU, the error names the stream.
    let untracked = CudaContext::new(spare)?.default_stream();
    let mut fused = [untracked.alloc_zeros::<i32>(PART)?];
    assert_fails(
        comm.on(&untracked).all_reduce_fused(&mut fused, Sum),
        format!("`stream` is on GPU {spare}"),
    );
    // cudarc frees an untracked buffer on the null stream of whichever context is current.
    untracked.context().bind_to_thread()?;
    drop(fused);
    assert_eq!(elsewhere.clone_dtoh(&far)?, [UNTOUCHED; PART]);
    fixture.assert_untouched(&near)?;
    fixture.assert_usable(comm)
}

fn a_context_that_is_not_primary(fixture: &Fixture) -> Result {
    // cudarc has `new_non_primary` only for some CUDA versions.
    type Create = extern "C" fn(&mut sys::CUcontext, u32, sys::CUdevice) -> sys::CUresult;
    let (ordinal, mut raw) = (fixture.world.device(), std::ptr::null_mut());
    let device = fixture.stream.context().cu_device();
    // SAFETY: that is the function's signature, and cudarc becomes the new context's only owner.
    let context = unsafe {
        sys::culib().get::<Create>("cuCtxCreate_v2")?(&mut raw, 0, device).result()?;
        CudaContext::from_raw_context(ordinal, device, raw)?
    };
    let stream = context.new_stream()?;
    let (mut foreign, mut own) = (stream.alloc_zeros::<i32>(PART)?, fixture.untouched(PART)?);
    let comm = &fixture.comm;
    assert_fails(
        comm.all_reduce_in_place(&mut foreign, Sum),
        "`dst` is not in the GPU's primary context",
    );
    assert_fails(
        comm.on(&stream).all_reduce_in_place(&mut own, Sum),
        "`stream` is not in the GPU's primary",
    );
    assert_fails(
        nccl::Comm::new(stream, &nccl::UniqueId::new()?, 0, 1),
        "primary context",
    );
    fixture.assert_untouched(&own)?;
    fixture.assert_usable(comm)
}
