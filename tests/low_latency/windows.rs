//! Calls on windows, whose buffers the other ranks read and write where they are.

use nccl::AllReducePath::{self, Direct, Nccl, Pipelined};
use nccl::ReduceOp::{Avg, Sum};
use nccl::{Comm, CommBuffer, DataType, Graph, MemoryKind};
use nccl_harness::fixture::{Fixture, assert_same, builder, download, with_fixture};
use nccl_harness::{Result, Suite, why};

use crate::numbers::{
    Float, assert_bits, bits, each_type, ordered_sum, padded, read, sums, values,
};
use crate::worlds::{case, in_parts, on_one_host, together};

pub fn register(suite: &mut Suite) {
    case(suite, Direct, "reproducible::all_three", |fixture, path| {
        each_type!(all_three(fixture, path))
    })
    .on("p2,p3,t4");
    case(suite, Direct, "a_norm_in_a_graph", a_norm_in_a_graph).on("p2,t4");
    case(
        suite,
        Direct,
        "only_one_buffer_is_a_window",
        only_one_buffer,
    )
    .on("t2");
    case(suite, Direct, "a_window_is_unmapped", is_unmapped)
        .on("t2")
        .emulator_only(why::FREE_MEMORY);
    let timed = suite.case("set_up::multicast_is_left_to_nccl", with_fixture(multicast));
    on_one_host(timed)
        .env("NCCL_NVLS_ENABLE", 1)
        .on("t4")
        .emulator_only(why::INJECTS);
}

fn window<T: Float>(fixture: &Fixture, comm: &Comm, values: &[T]) -> Result<CommBuffer<T>> {
    fixture.between_barriers(|| {
        let mut window = comm.alloc(values.len(), MemoryKind::Window)?;
        comm.stream()
            .memcpy_htod(values, &mut window.as_view_mut())?;
        Ok(window)
    })
}

fn assert_and_drop<T: Float>(fixture: &Fixture, window: CommBuffer<T>, expected: &[T]) -> Result {
    let found = fixture.between_barriers(|| download(&fixture.comm, &window.as_view()))?;
    assert_same(&bits(&found), &bits(expected));
    fixture.between_barriers(|| {
        drop(window);
        Ok(())
    })
}

fn all_three<T: Float>(fixture: &Fixture, _: AllReducePath) -> Result {
    let (comm, rank, size) = (&*fixture.comm, fixture.rank(), fixture.size());
    for (start, part) in [(0, 4096), (3, 333)] {
        let (len, own) = (part * size, rank * part..(rank + 1) * part);
        let (inside, terms) = (start..start + len, padded(start, &values::<T>(rank, len)));
        let [mut x, mut y, mut z] = [(); 3].map(|()| window(fixture, comm, &terms).unwrap());
        let mut share = fixture.upload(&values::<T>(0, part))?;
        in_parts(fixture, (Direct, 5), || {
            let (mut x, mut y, mut z) = (x.as_view_mut(), y.as_view_mut(), z.as_view_mut());
            comm.all_reduce(
                &x.slice(inside.clone()),
                &mut y.slice_mut(inside.clone()),
                Avg,
            )?;
            comm.reduce_scatter(&x.slice(inside.clone()), &mut share, Sum)?;
            comm.all_gather(&share, &mut z.slice_mut(inside.clone()))?;
            comm.reduce_scatter_in_place(&mut x.slice_mut(inside.clone()), Sum)?;
            comm.all_gather_in_place(&mut x.slice_mut(inside.clone()))
        })?;
        let (all, averages) = (
            sums::<T>(fixture, len),
            ordered_sum(size, size, |rank| values(rank, len)),
        );
        assert_bits(fixture, &share, &all[own])?;
        for (window, expected) in [(x, &all), (y, &averages), (z, &all)] {
            assert_and_drop(fixture, window, &padded(start, expected))?;
        }
    }
    Ok(())
}

fn a_norm_in_a_graph(fixture: &Fixture, path: AllReducePath) -> Result {
    const ROW: usize = 1003;
    let (comm, terms) = (&*fixture.comm, values::<f32>(fixture.rank(), 3 * ROW));
    let others = || {
        Result::Ok((
            fixture.upload(&values(100, 3 * ROW))?,
            fixture.upload(&values(101, ROW))?,
        ))
    };
    let (mut x, (mut residual, weight)) = (fixture.upload(&terms)?, others()?);
    together(fixture, path, || {
        comm.all_reduce_add_rms_norm(&mut x, &mut residual, &weight, 1e-5)
    })?;

    let mut graph = Graph::new(comm, (window(fixture, comm, &terms)?, others()?));
    in_parts(fixture, (Direct, 1), || {
        graph.record(|recorder, (mut x, (mut residual, weight))| {
            recorder.all_reduce_add_rms_norm(&mut x, &mut residual, &weight, 1e-5)
        })
    })?;
    together(fixture, path, || graph.replay())?;
    let (window, _) = fixture.between_barriers(|| Ok(graph.into_buffers()))?;
    assert_and_drop(fixture, window, &read(fixture, &x)?)
}

/// The peers cannot reach the other one, so the call goes through the inbox.
fn only_one_buffer(fixture: &Fixture, _: AllReducePath) -> Result {
    let (comm, terms) = (&*fixture.comm, values::<f32>(fixture.rank(), 999));
    let (x, mut y) = (window(fixture, comm, &terms)?, fixture.upload(&terms)?);
    in_parts(fixture, (Pipelined, 1), || comm.all_reduce(&x, &mut y, Sum))?;
    assert_bits(fixture, &y, &sums(fixture, 999))?;
    assert_and_drop(fixture, x, &terms)
}

/// A peer's mapping would keep the memory.
fn is_unmapped(fixture: &Fixture, _: AllReducePath) -> Result {
    let free = || fixture.between_barriers(|| Ok(fixture.stream.context().mem_get_info()?.0));
    let use_one = || {
        assert_and_drop(
            fixture,
            window(fixture, &fixture.comm, &[1_f32; 99])?,
            &[1.0; 99],
        )
    };
    use_one()?;
    let before = free()?;
    use_one()?;
    assert_eq!(free()?, before);
    Ok(())
}

/// Unless the sums must be reproducible.
fn multicast(fixture: &Fixture) -> Result {
    for (is_reproducible, path) in [(false, Nccl), (true, Direct)] {
        let comm = fixture.join(builder().low_latency(true).reproducible(is_reproducible))?;
        let paths = comm.all_reduce_paths().in_windows();
        assert_eq!(paths.path(DataType::F32, 1 << 20, Sum), path);
        assert_eq!(paths.all_gather_path(DataType::F32, 1 << 20), Nccl);
        fixture.close(comm)?;
    }
    Ok(())
}
