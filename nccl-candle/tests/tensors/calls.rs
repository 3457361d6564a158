//! The collectives and messages.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor, Var};
use nccl::ReduceOp::{Avg, Max, Sum};
use nccl_candle::{TensorExt, broadcast_tensors};

use crate::common::{Result, assert_fails};
use crate::{RANKS, Rank};

pub fn collectives(rank: &Rank) -> Result {
    let comm = &rank.comm;
    for (op, divisor) in [(Sum, 1.0), (Avg, RANKS as f64)] {
        let reduced = |all: &[Tensor]| Tensor::stack(all, 0)?.sum(0)? / divisor;
        rank.assert_matches(|x| x.all_reduce(comm, op), |all, _| reduced(all))?;
        for dim in 0..3 {
            let part = |all: &[Tensor], of: usize| Ok(reduced(all)?.chunk(RANKS, dim)?[of].clone());
            rank.assert_matches(|x| x.reduce_scatter(comm, dim, op), part)?;
        }
    }
    for dim in 0..3 {
        rank.assert_matches(|x| x.all_gather(comm, dim), |all, _| Tensor::cat(all, dim))?;
    }
    for (split, concat) in (0..9).map(|pair| (pair / 3, pair % 3)) {
        let arrived = |all: &[Tensor], at: usize| {
            let parts = all.iter().map(|x| Ok(x.chunk(RANKS, split)?[at].clone()));
            Tensor::cat(&parts.collect::<candle_core::Result<Vec<_>>>()?, concat)
        };
        rank.assert_matches(|x| x.all_to_all(comm, split, concat), arrived)?;
    }
    let scalar = |value: usize| Tensor::new(value as f32, &rank.device);
    rank.assert_close(
        &scalar(comm.rank())?.all_reduce(comm, Max)?,
        &scalar(RANKS - 1)?,
    )
}

pub fn messages(rank: &Rank) -> Result {
    let comm = &rank.comm;
    for dtype in [
        DType::U8,
        DType::U32,
        DType::I64,
        DType::F16,
        DType::BF16,
        DType::F64,
    ] {
        let of = |rank_number| -> Result<_> {
            Ok((rank.noise(rank_number, &[2, 5])?.abs()? * 99.0)?
                .to_dtype(dtype)?
                .t()?)
        };
        rank.assert_close(&of(comm.rank())?.broadcast_from(comm, 1)?, &of(1)?)?;
        match comm.rank() {
            0 => of(0)?.send(comm, 2)?,
            2 => rank.assert_close(
                &nccl_candle::recv(comm, 0, (5, 2), dtype, &rank.device)?,
                &of(0)?,
            )?,
            _ => {}
        }
    }
    Ok(())
}

pub fn norm(rank: &Rank) -> Result {
    let part = |of| -> Result<_> { Ok(rank.noise(of, &[8, 2, 3])?.transpose(0, 2)?) };
    let (residual, weight) = (rank.noise(7, &[3, 2, 8])?, rank.noise(8, &[8])?);
    let (normed, sum) =
        part(rank.comm.rank())?.all_reduce_add_rms_norm(&rank.comm, &residual, &weight, 0.1)?;
    let expected = (((part(0)? + part(1)?)? + part(2)?)? + &residual)?;
    rank.assert_close(&sum, &expected)?;
    rank.assert_close(
        &normed,
        &candle_nn::ops::rms_norm_slow(&expected, &weight, 0.1)?,
    )?;
    rank.assert_close(&residual, &rank.noise(7, &[3, 2, 8])?)
}

pub fn refusals(rank: &Rank) -> Result {
    let (comm, x) = (&rank.comm, Var::from_tensor(&rank.noise(0, &[4, 3])?)?);
    assert_fails(
        x.reduce_scatter(comm, 0, Sum),
        "no equal part for each of 3",
    );
    assert_fails(x.all_to_all(comm, 0, 1), "all_to_all: dimension 0");
    assert_fails(x.all_to_all(comm, 1, 2), "out of range");
    assert_fails(x.all_gather(comm, 2), "out of range");
    let Err(candle_core::Error::Cuda(error)) = x.broadcast_from(comm, 3) else {
        return Err("a bad root was not refused".into());
    };
    assert!(matches!(
        error.downcast_ref(),
        Some(nccl::Error::RankOutOfRange { .. })
    ));
    assert_fails(
        x.all_reduce(comm, Max)?.sum_all()?.backward(),
        "have a gradient",
    );
    assert_fails(
        x.all_reduce_add_rms_norm(comm, &x.t()?, &x.get(0)?, 0.1),
        "needs that shape",
    );
    Ok(comm.barrier()?)
}

pub fn fp8_moves(rank: &Rank) -> Result {
    let comm = &rank.comm;
    let of = |seed: usize| {
        let bytes = [1, 0x38, 0xc0, 0x7e].map(|byte| byte - seed.min(1) as u8);
        Tensor::from_raw_buffer(&bytes, DType::F8E4M3, &[2, 2], &rank.device)
    };
    let wide = |x: Tensor| x.to_device(&Device::Cpu)?.to_dtype(DType::F32);
    let (own, all) = (of(comm.rank())?, [of(0)?, of(1)?, of(2)?].map(wide));
    let all = all.into_iter().collect::<candle_core::Result<Vec<_>>>()?;
    let (first, gathered) = (own.broadcast_from(comm, 0)?, own.all_gather(comm, 0)?);
    comm.synchronize()?;
    rank.assert_close(&wide(first)?, &all[0])?;
    rank.assert_close(&wide(gathered)?, &Tensor::cat(&all, 0)?)
}

pub fn named_tensors(rank: &Rank) -> Result {
    let (comm, device) = (&rank.comm, &rank.device);
    let fp8 = Tensor::from_raw_buffer(&[1, 0x38, 0xc0, 0x7f], DType::F8E4M3, &[2, 2], device)?;
    let variable = Var::from_tensor(&rank.noise(1, &[5])?)?;
    let sent = [
        ("fp8", fp8),
        ("packed", Tensor::new(&[305_419_896_i32, -1], device)?),
        (
            "transposed",
            rank.noise(0, &[2, 3])?.to_dtype(DType::BF16)?.t()?,
        ),
        ("variable", variable.as_tensor().clone()),
        ("scalar", Tensor::new(0.1_f64, device)?),
        ("empty", Tensor::zeros((0, 4), DType::U8, device)?),
    ];
    let sent = HashMap::from(sent.map(|(name, tensor)| (name.to_owned(), tensor)));
    let own = match comm.rank() {
        0 => HashMap::new(),
        1 => sent.clone(),
        _ => HashMap::from([("ignored".into(), rank.noise(0, &[2])?)]),
    };
    let received = broadcast_tensors(&comm.without_deadline(), &own, 1, device)?;
    let file = |tensors| nccl_candle::safetensors::serialize(tensors, None);
    assert_eq!(file(&received)?, file(&sent)?);
    assert!(received.values().all(|tensor| !tensor.track_op()));
    assert!(broadcast_tensors(comm, &own, 0, device)?.is_empty());

    let mut own = own;
    if comm.rank() == 1 {
        let scale = Tensor::from_raw_buffer(&[127], DType::F8E8M0, &[1], &Device::Cpu)?;
        own.insert("scale".into(), scale);
    }
    assert_fails(broadcast_tensors(comm, &own, 1, device), "scale is f8e8m0");
    assert_fails(broadcast_tensors(comm, &own, RANKS, device), "root");
    Ok(comm.barrier()?)
}
