//! The `unsafe` tier: foreign memory, streams and communicators.

use nccl::cudarc::driver::{CudaContext, DevicePtr};
use nccl::{Comm, DataType, PreMulSum, RawBuffer};
use nccl_harness::fixture::{Fixture, UNTOUCHED, assert_fails, builder, terms_of};
use nccl_harness::{Result, Suite, why};

use crate::cases::case;

pub fn register(suite: &mut Suite) {
    case(suite, addresses_and_a_raw_stream);
    case(suite, a_raw_stream_beside_a_cudarc_buffer);
    case(suite, an_address_beside_a_cudarc_buffer).on("p2,t2");
    case(suite, a_clone_keeps_the_communicator).on("p2");
    case(suite, a_handle_is_given_up_lent_and_taken_back).gpu_layouts("p3", why::SLOW);
    case(suite, a_null_handle_or_the_wrong_device_is_refused)
        .emulator_only(why::OTHER_MACHINE)
        .on("p2");
}

fn addresses_and_a_raw_stream(fixture: &Fixture) -> Result {
    let (size, (next, previous)) = (fixture.size(), fixture.neighbours());
    let (input, output) = (fixture.terms(5)?, fixture.untouched(12 + 5 * size)?);
    let [from, to] = [&input, &output].map(|buffer| buffer.device_ptr(&fixture.stream).0);
    // SAFETY: the ranges lie apart in the two buffers, which nothing else uses until the wait
    // below, and the fixture keeps the stream.
    let (comm, src, mut weighed, mut passed, mut gathered) = unsafe {
        (
            fixture.comm.on_raw(fixture.side.cu_stream()),
            RawBuffer::new(from, 5, DataType::I32),
            RawBuffer::new(to + 4, 5, DataType::I32),
            RawBuffer::new(to + 24, 5, DataType::I32),
            RawBuffer::new(to + 44, 5 * size, DataType::I32),
        )
    };
    comm.all_reduce(&src, &mut weighed, PreMulSum(3_i32))?;
    comm.send_recv(&src, &mut passed, next, previous)?;
    fixture.barrier();
    comm.all_gather(&src, &mut gathered)?;
    comm.synchronize()?;

    let mut expected = vec![UNTOUCHED];
    expected.extend(fixture.sums(5).iter().map(|sum| 3 * sum));
    expected.extend(
        [previous]
            .into_iter()
            .chain(0..size)
            .flat_map(|rank| terms_of(rank, 5)),
    );
    expected.push(UNTOUCHED);
    fixture.assert_holds(&output, &expected)
}

fn a_raw_stream_beside_a_cudarc_buffer(fixture: &Fixture) -> Result {
    // SAFETY: the fixture keeps the stream.
    let comm = unsafe { fixture.comm.on_raw(fixture.side.cu_stream()) };
    crate::ordering::assert_ordered(fixture, &comm, &fixture.stream)
}

fn a_handle_is_given_up_lent_and_taken_back(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder())?;
    let handle = comm.as_raw();
    assert_fails(comm.on(&fixture.side).into_raw(), "1 other handles");
    assert_eq!(comm.into_raw()?, handle);

    // SAFETY: the handle is ready, and only this value uses it until it is dropped.
    let borrowed = unsafe { Comm::from_raw_borrowed(fixture.stream.clone(), handle) }?;
    assert_eq!(
        (borrowed.rank(), borrowed.size()),
        (fixture.rank(), fixture.size())
    );
    fixture.assert_usable(&borrowed)?;
    borrowed.abort_handle().abort();
    assert_fails(borrowed.barrier(), "the communicator is dead");
    drop(borrowed);

    // SAFETY: a borrower never ends the handle, and now nothing else uses it.
    let owned = unsafe { Comm::from_raw(fixture.stream.clone(), handle) }?;
    assert_eq!(owned.as_raw(), handle);
    fixture.assert_usable(&owned)?;
    fixture.close(owned)
}

fn a_null_handle_or_the_wrong_device_is_refused(fixture: &Fixture) -> Result {
    let handle = fixture.join(builder())?.into_raw()?;
    let (own, spare) = (fixture.world.device(), fixture.size());
    let elsewhere = CudaContext::new(spare)?.default_stream();
    // SAFETY: the handle is ready and unused, and a refusal leaves it so.
    let comm = unsafe {
        assert_fails(
            Comm::from_raw(fixture.stream.clone(), std::ptr::null_mut()),
            "`handle` is null",
        );
        let problem = format!("`stream` is on GPU {spare} but the communicator is on GPU {own}");
        assert_fails(Comm::from_raw(elsewhere, handle), problem);
        Comm::from_raw(fixture.stream.clone(), handle)?
    };
    fixture.assert_usable(&comm)
}

fn an_address_beside_a_cudarc_buffer(fixture: &Fixture) -> Result {
    let (input, mut output) = (fixture.terms(5)?, fixture.untouched(5)?);
    let address = input.device_ptr(&fixture.stream).0;
    // SAFETY: the buffer is only read, on its own stream, and outlives the wait below.
    let raw = |data_type| unsafe { RawBuffer::new(address, 5, data_type) }.typed();
    let sum = |src, dst: &mut _| fixture.comm.all_reduce(&src, dst, nccl::ReduceOp::Sum);
    assert_fails(sum(raw(DataType::F32), &mut output), "is of type");
    sum(raw(DataType::I32), &mut output)?;
    fixture.assert_holds(&output, &fixture.sums(5))
}

fn a_clone_keeps_the_communicator(fixture: &Fixture) -> Result {
    let comm = fixture.join(builder())?;
    let clone = comm.clone();
    assert_fails(comm.close(), "1 other handles");
    fixture.assert_usable(&clone)?;
    fixture.close(clone)
}
