//! Ranks whose calls differ.

use candle_core::{DType, Module, Tensor, Var};
use candle_nn::{Init, VarMap};
use nccl::Comm;
use nccl::ReduceOp::Sum;
use nccl_candle::{ColumnParallelLinear, DataParallel, RowParallelLinear, TensorExt};

use crate::common::{Result, assert_fails};
use crate::{RANKS, Rank};

/// The error must hold `text`, and give lines of this file only.
fn assert_differs(
    rank: &Rank,
    text: &str,
    call: impl FnOnce(&Comm) -> candle_core::Result<()>,
) -> Result {
    let comm = rank.comm.split(Some(0), 0)?.ok_or("no communicator")?;
    let error = match call(&comm) {
        Ok(()) => comm.barrier().expect_err(text).to_string(),
        Err(error) => error.to_string(),
    };
    for part in ["different calls", text, file!()] {
        assert!(error.contains(part), "{part:?} is not in {error}");
    }
    assert!(!error.contains("src/"), "{error}");
    // Otherwise the rank would fail with it.
    assert_fails(comm.close(), "different calls");
    Ok(())
}

/// Rank 0 differs from the others.
pub fn shapes(rank: &Rank) -> Result {
    let is_odd = rank.comm.rank() == 0;
    let (x, name) = match is_odd {
        true => (rank.noise(0, &[3, 6])?, "left"),
        false => (rank.noise(0, &[6, 3])?, "right"),
    };
    let (square, row) = (rank.noise(0, &[3, 3])?, rank.noise(0, &[3])?);
    let batch = x.reshape(if is_odd { (2, 3, 3) } else { (3, 2, 3) })?;

    assert_differs(rank, "[3, 6]", |comm| x.all_reduce(comm, Sum).map(drop))?;
    assert_differs(rank, "[3, 6]", |comm| x.all_gather(comm, 0).map(drop))?;
    assert_differs(rank, "[3, 6]", |comm| x.broadcast_from(comm, 0).map(drop))?;
    assert_differs(rank, "[3, 6]", |comm| match comm.rank() {
        0 => x.send(comm, 1),
        1 => nccl_candle::recv(comm, 0, (6, 3), DType::F32, &rank.device).map(drop),
        _ => Ok(()),
    })?;
    assert_differs(rank, "along 1", |comm| {
        square.all_gather(comm, usize::from(is_odd)).map(drop)
    })?;
    assert_differs(rank, "from 0 to 1", |comm| {
        square.all_to_all(comm, 0, usize::from(is_odd)).map(drop)
    })?;
    assert_differs(rank, "along 1", |comm| {
        square
            .reduce_scatter(comm, usize::from(is_odd), Sum)
            .map(drop)
    })?;
    assert_differs(rank, "[2, 3, 3]", |comm| {
        batch
            .all_reduce_add_rms_norm(comm, &batch, &row, 0.1)
            .map(drop)
    })?;
    assert_differs(rank, "[2, 3, 3]", |comm| {
        RowParallelLinear::new(comm, square.clone(), None)
            .forward(&batch)
            .map(drop)
    })?;
    assert_differs(rank, "[2, 3, 3]", |comm| {
        ColumnParallelLinear::new(comm, square.clone(), None)
            .forward_gathered(&batch)
            .map(drop)
    })?;
    assert_differs(rank, "left", |comm| {
        row.all_reduce(&comm.labelled(name), Sum).map(drop)
    })
}

pub fn bucket_sizes(rank: &Rank) -> Result {
    let map = VarMap::new();
    let variable = |name| map.get(2, name, Init::Const(0.0), DType::F32, &rank.device);
    let loss = (variable("a")? + variable("b")?)?.sum_all()?;
    assert_differs(rank, "gradients from a on", |comm| {
        let parallel = DataParallel::new(comm, &map)?.bucket_bytes(100 * comm.rank());
        parallel.backward(&loss).map(drop)
    })
}

/// candle makes these calls, so the error gives the line of the forward call or of the layer.
pub fn calls_by_candle(rank: &Rank) -> Result {
    let is_odd = rank.comm.rank() == 0;
    let x = Var::from_tensor(&rank.noise(0, if is_odd { &[2, 3, 3] } else { &[3, 2, 3] })?)?;
    let (square, row) = (
        rank.noise(0, &[3, 3])?,
        Var::from_tensor(&rank.noise(0, &[3])?)?,
    );
    assert_differs(rank, "gradient of shape [2, 3, 3]", |comm| {
        let y = ColumnParallelLinear::new(comm, square.clone(), None).forward(&x)?;
        y.sum_all()?.backward().map(drop)
    })?;
    assert_differs(rank, "left, gradient of shape [3]", |comm| {
        let left = row.all_reduce(&comm.labelled("left"), Sum)?;
        let right = row.all_reduce(&comm.labelled("right"), Sum)?;
        let loss = if is_odd { left } else { right };
        loss.sum_all()?.backward().map(drop)
    })?;
    assert_differs(rank, "[2, 3, 3]", |comm| {
        x.apply(&RowParallelLinear::new(comm, square.clone(), None))
            .map(drop)
    })?;
    assert_differs(rank, "[2, 3, 3]", |comm| {
        let layer = RowParallelLinear::new(comm, square.clone(), None);
        candle_nn::seq().add(layer).forward(&x).map(drop)
    })
}

pub fn one_call_carries_label_and_shape(rank: &Rank) -> Result {
    let comm = &rank.comm;
    let x = rank.noise(0, &[2, 3])?;
    // Ranks that bypass this crate can match it only if it makes one call.
    if comm.rank() == 0 {
        x.all_reduce(&comm.labelled("mlp"), Sum)?;
    } else {
        let mut zeros = comm.stream().alloc_zeros::<f32>(6)?;
        (comm.labelled("mlp, shape [2, 3]")).all_reduce_in_place(&mut zeros, Sum)?;
        comm.synchronize()?;
        assert_eq!(
            comm.stream().clone_dtoh(&zeros)?,
            x.flatten_all()?.to_vec1::<f32>()?
        );
    }
    Ok(comm.barrier()?)
}

pub fn loops_in_each_ranks_own_order(rank: &Rank) -> Result {
    let (map, own) = (VarMap::new(), rank.comm.rank());
    let (mut variables, mut loss) = (Vec::new(), rank.noise(0, &[2])?);
    for number in 0..12 {
        // The ranks' tensors then have different ids.
        for _ in 0..own {
            rank.noise(0, &[1])?;
        }
        let name = format!("v{number}");
        variables.push(map.get(2, &name, Init::Const(1.0), DType::F32, &rank.device)?);
        loss = (loss + &variables[number] * (number + 1) as f64)?;
    }
    let gradients = loss.sum_all()?.backward()?;
    let of = |variable: &Tensor| gradients.get(variable).expect("the loss uses it");
    let add = |comm: &Comm, variable: &Tensor| of(variable).all_reduce(comm, Sum);

    assert_differs(rank, "DataParallel", |comm| {
        (map.all_vars().iter()).try_for_each(|variable| add(comm, variable).map(drop))
    })?;
    assert_differs(rank, "DataParallel", |comm| {
        (map.all_vars().iter()).try_for_each(|variable| variable.broadcast_from(comm, 0).map(drop))
    })?;
    // Both orders go up and then down.
    assert_differs(rank, "DataParallel", |comm| {
        let order = if own == 0 { [0, 2, 1] } else { [1, 2, 0] };
        (order.into_iter()).try_for_each(|number| add(comm, &variables[number]).map(drop))
    })?;

    // Any order will do if it is the same on all ranks.
    for number in [3, 11, 0, 7, 3, 4] {
        let sum = Tensor::full((RANKS * (number + 1)) as f32, 2, &rank.device)?;
        rank.assert_close(&add(&rank.comm, &variables[number])?, &sum)?;
    }
    // With labels, the ranks may have made their tensors in different orders.
    for step in 0..3 {
        let sum = add(&rank.comm.labelled(step), &variables[(step + own) % 3])?;
        rank.assert_close(&sum, &Tensor::full(6_f32, 2, &rank.device)?)?;
    }
    Ok(())
}
