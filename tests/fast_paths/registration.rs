//! Registering memory that a framework owns.

use nccl::{Comm, DataType, MemoryKind, RawBuffer, ReduceOp};
use nccl_harness::fixture::{Fixture, assert_fails, builder, terms_of, with_fixture};
use nccl_harness::{Allocation, Result, Suite};

use crate::memory::{KINDS, assert_granted};
use crate::staging::PART;

const BYTES: usize = 2 << 20;

pub fn register(suite: &mut Suite) {
    (suite.case("registration::gives_right_results", with_fixture(results))).on("p2,t2");
    (suite.case(
        "registration::bad_ranges_are_refused",
        with_fixture(bad_ranges),
    ))
    .on("p2");
}

/// Lends `body` the address of an allocation of the program's own.
fn with_allocation(fixture: &Fixture, body: impl FnOnce(u64) -> Result) -> Result {
    let allocation = Allocation::new(fixture, BYTES)?;
    body(allocation.address)?;
    // SAFETY: the body has waited for its work, and has deregistered the memory.
    unsafe { allocation.free(fixture) }
}

/// Each call has a plain buffer too, so it goes wrong unless the registration is known here.
fn use_beside_plain_memory(fixture: &Fixture, comm: &Comm, address: u64) -> Result {
    let (src, mut dst) = (fixture.terms(PART)?, fixture.untouched(PART)?);
    let (next, previous) = fixture.neighbours();
    // SAFETY: the range lies in the allocation, which only this stream uses.
    let mut own = unsafe { RawBuffer::new(address + 4096, PART, DataType::I32) }.typed();
    fixture.together(comm, || {
        comm.send_recv(&src, &mut own, next, previous)?;
        comm.send_recv(&own, &mut dst, previous, next)
    })?;
    fixture.assert_holds(&dst, &terms_of(fixture.rank(), PART))?;
    fixture.together(comm, || comm.all_reduce(&own, &mut dst, ReduceOp::Sum))?;
    fixture.assert_holds(&dst, &fixture.sums(PART))
}

fn results(fixture: &Fixture) -> Result {
    let (comm, other) = (&*fixture.comm, fixture.join(builder())?);
    with_allocation(fixture, |address| {
        let register = |comm: &Comm, kind| {
            // SAFETY: it is a whole allocation, which is freed after it has been deregistered.
            fixture.together(comm, || unsafe { comm.register(address, BYTES, kind) })
        };
        for kind in KINDS {
            let allocated = fixture.between_barriers(|| Ok(comm.alloc::<u8>(1, kind)?.kind()))?;
            let registered = register(comm, kind)?;
            assert_eq!(registered.kind(), allocated);
            assert_granted(fixture, kind, registered.kind())?;
            // A second communicator's registration ends first.
            let second = register(&other, MemoryKind::Registered)?;
            fixture.together(&other, || second.deregister())?;
            use_beside_plain_memory(fixture, comm, address)?;
            fixture.together(comm, || registered.deregister())?;
        }
        Ok(())
    })?;
    fixture.close(other)
}

fn bad_ranges(fixture: &Fixture) -> Result {
    let comm = &*fixture.comm;
    with_allocation(fixture, |address| {
        // SAFETY: only the whole allocation is accepted, and it is freed after that has ended.
        let register =
            |comm: &Comm, address, bytes, kind| unsafe { comm.register(address, bytes, kind) };
        let kind = MemoryKind::Registered;
        assert_fails(register(comm, 0, BYTES, kind), "are no memory");
        assert_fails(register(comm, address, 0, kind), "are no memory");
        assert_fails(register(comm, address, usize::MAX, kind), "overflow");
        let misaligned = register(comm, address + 16, 16, MemoryKind::Window);
        assert_fails(misaligned, "a multiple of 4096");
        let registered = register(comm, address, BYTES, kind)?;
        assert_granted(fixture, kind, registered.kind())?;
        if registered.kind() == kind {
            assert_fails(register(comm, address, BYTES, kind), "registered already");
            assert_fails(register(comm, address + 4096, 4096, kind), "overlap");
        }
        Ok(registered.deregister()?)
    })?;
    fixture.assert_usable(comm)
}
