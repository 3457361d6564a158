//! Every call and layer against the same arithmetic on one rank, which can make all ranks' inputs.
//!
//! Three processes share the first GPU. Without the feature `cuda`, and with no GPU, it is emulated.

mod common;

use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{Init, VarMap};
use nccl::Comm;
use nccl::ReduceOp::{Avg, Max, Sum};
use nccl_candle::{Checkpoint, ColumnParallelLinear, RowParallelLinear, Shard, TensorExt};

use common::{Result, assert_fails};

const RANKS: usize = 3;

fn main() -> Result {
    if !cfg!(feature = "cuda") {
        nccl_emulator::install_if_no_gpu();
    }
    let builder = Comm::builder().timeout(std::time::Duration::from_secs(60));
    builder.spawn_processes_on(&[0; RANKS], |comm| {
        let device = nccl_candle::device(&comm)?;
        let rank = Rank { comm, device };
        for test in [
            collectives,
            messages,
            norm,
            layers,
            refusals,
            fp8_moves,
            quantized_layers,
            padded_layers,
            shared_head,
            variables,
            mismatches,
        ] {
            test(&rank)?;
        }
        println!("rank {} passed on {:?}", rank.comm.rank(), rank.device);
        Ok(())
    })
}

struct Rank {
    comm: Comm,
    device: Device,
}

impl Rank {
    fn noise(&self, seed: usize, dims: &[usize]) -> Result<Tensor> {
        let values =
            (0..dims.iter().product()).map(|at: usize| ((at * 37 + seed * 101) as f32).sin());
        Ok(Tensor::from_iter(values, &self.device)?.reshape(dims)?)
    }

    #[track_caller]
    fn assert_close(&self, actual: &Tensor, expected: &Tensor) -> Result {
        self.comm.synchronize()?;
        assert_eq!(actual.dims(), expected.dims());
        let errors = (actual - expected)?
            .to_dtype(DType::F32)?
            .flatten_all()?
            .to_vec1::<f32>()?;
        assert!(
            errors.iter().all(|error| error.abs() < 1e-4),
            "{actual}\n{expected}"
        );
        Ok(())
    }

    /// `whole` gives a rank's result from all ranks' inputs. Each rank's loss weighs it differently.
    #[track_caller]
    fn assert_matches(
        &self,
        call: impl Fn(&Tensor) -> candle_core::Result<Tensor>,
        whole: impl Fn(&[Tensor], usize) -> candle_core::Result<Tensor>,
    ) -> Result {
        let own = self.comm.rank();
        let variables =
            (0..RANKS).map(|rank| Ok(Var::from_tensor(&self.noise(rank, &[4, 3, 6])?)?));
        let variables = variables.collect::<Result<Vec<_>>>()?;
        let loss = |y: &Tensor, rank| -> Result<_> {
            Ok((y * self.noise(9 + rank, y.dims())?)?.sum_all()?)
        };
        // Contiguous from an offset, and then not contiguous.
        for layout in [[0, 1, 2], [2, 0, 1]] {
            let view = |x: &Var| x.narrow(0, 1, 3)?.permute(layout);
            let inputs = variables
                .iter()
                .map(view)
                .collect::<candle_core::Result<Vec<_>>>()?;
            let y = call(&inputs[own])?;
            self.assert_close(&y, &whole(&inputs, own)?)?;
            let losses = (0..RANKS).map(|rank| loss(&whole(&inputs, rank)?, rank));
            let total = Tensor::stack(&losses.collect::<Result<Vec<_>>>()?, 0)?.sum_all()?;
            self.assert_close(
                &gradient(&loss(&y, own)?, &variables[own])?,
                &gradient(&total, &variables[own])?,
            )?;
        }
        Ok(())
    }
}

fn gradient(loss: &Tensor, of: &Tensor) -> Result<Tensor> {
    Ok(loss.backward()?.remove(of).ok_or("no gradient")?)
}

fn collectives(rank: &Rank) -> Result {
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
    let scalar = |value: usize| Tensor::new(value as f32, &rank.device);
    rank.assert_close(
        &scalar(comm.rank())?.all_reduce(comm, Max)?,
        &scalar(RANKS - 1)?,
    )
}

fn messages(rank: &Rank) -> Result {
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

fn norm(rank: &Rank) -> Result {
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

fn layers(rank: &Rank) -> Result {
    let (comm, folder) = (&rank.comm, tempfile::tempdir()?);
    let shapes = [
        ("up.weight", &[6, 4][..]),
        ("up.bias", &[6]),
        ("down.weight", &[4, 6]),
        ("down.bias", &[4]),
    ];
    let mut whole = Vec::new();
    for (seed, (name, dims)) in shapes.into_iter().enumerate() {
        whole.push(Var::from_tensor(&rank.noise(seed, dims)?)?.into_inner());
        whole[seed].save_safetensors(name, folder.path().join(format!("{name}.safetensors")))?;
    }
    let x = Var::from_tensor(&rank.noise(5, &[2, 5, 4])?)?;
    let hidden = candle_nn::Linear::new(whole[0].clone(), Some(whole[1].clone())).forward(&x)?;
    let expected = candle_nn::Linear::new(whole[2].clone(), Some(whole[3].clone()))
        .forward(&hidden.tanh()?)?;

    let checkpoint = Checkpoint::open(folder.path(), DType::F32, &rank.device)?;
    let up = ColumnParallelLinear::load(comm, &checkpoint, "up")?;
    let down = RowParallelLinear::load(comm, &checkpoint, "down")?;
    let own = up.forward(&x)?.tanh()?;
    rank.assert_close(&down.forward(&own)?, &expected)?;
    let (_, sum) = down.forward_add_rms_norm(&own, &x, &whole[3], 0.1)?;
    rank.assert_close(&sum, &(&expected + &*x)?)?;

    // One loss, on both the output and the gathered hidden units.
    let loss = |y: &Tensor, hidden: &Tensor| y.sqr()?.sum_all()? + hidden.sqr()?.sum_all()?;
    let weight = Var::from_tensor(&checkpoint.shard("up.weight", Shard::of(comm, 0))?)?;
    let bias = checkpoint.shard("up.bias", Shard::of(comm, 0))?;
    let up = ColumnParallelLinear::new(comm, weight.as_tensor().clone(), Some(bias));
    let ours = loss(
        &down.forward(&up.forward(&x)?.tanh()?)?,
        &up.forward_gathered(&x)?,
    )?;
    let theirs = loss(&expected, &hidden)?;
    rank.assert_close(&gradient(&ours, &x)?, &gradient(&theirs, &x)?)?;
    let own_rows = gradient(&theirs, &whole[0])?.narrow(0, 2 * comm.rank(), 2)?;
    rank.assert_close(&gradient(&ours, &weight)?, &own_rows)?;

    assert_fails(
        checkpoint.shard("up.weight", Shard::of(comm, 1)),
        "ranks that divides",
    );
    assert_fails(
        checkpoint.shard("up.bias", Shard::of(comm, 1)),
        "along dimension 1",
    );
    assert_fails(checkpoint.get("gate.weight"), "gate.weight");
    Ok(())
}

fn refusals(rank: &Rank) -> Result {
    let (comm, x) = (&rank.comm, Var::from_tensor(&rank.noise(0, &[4, 3])?)?);
    assert_fails(
        x.reduce_scatter(comm, 0, Sum),
        "no equal part for each of 3",
    );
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

fn fp8_moves(rank: &Rank) -> Result {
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

fn quantized_layers(rank: &Rank) -> Result {
    let (comm, file) = (&rank.comm, tempfile::NamedTempFile::new()?);
    let tensors = [
        ("fp8.weight", DType::F8E4M3),
        ("fp8.weight_scale", DType::F32),
        ("packed.qweight", DType::I32),
    ];
    let tensors =
        tensors.map(|(name, dtype)| Ok((name, Tensor::zeros((3, 3), dtype, &Device::Cpu)?)));
    candle_core::safetensors::save(&tensors.into_iter().collect::<Result<_>>()?, &file)?;
    let checkpoint = Checkpoint::open(&file, DType::F32, &rank.device)?;
    for (name, cause) in [("fp8", "is F8_E4M3"), ("packed", "packed.qweight")] {
        assert_fails(ColumnParallelLinear::load(comm, &checkpoint, name), cause);
        assert_fails(
            ColumnParallelLinear::load_padded(comm, &checkpoint, name),
            cause,
        );
        assert_fails(RowParallelLinear::load(comm, &checkpoint, name), cause);
    }
    Ok(())
}

fn padded_layers(rank: &Rank) -> Result {
    // Of 4 outputs the last rank has none.
    for outputs in [4, 5, 6] {
        let (weight, bias) = (rank.noise(0, &[outputs, 2])?, rank.noise(1, &[outputs])?);
        let file = tempfile::NamedTempFile::new()?;
        let tensors = [("head.weight", weight.clone()), ("head.bias", bias.clone())];
        candle_core::safetensors::save(&tensors.into(), &file)?;
        let checkpoint = Checkpoint::open(&file, DType::F32, &rank.device)?;
        let head = ColumnParallelLinear::load_padded(&rank.comm, &checkpoint, "head")?;
        let x = Var::from_tensor(&rank.noise(2, &[3, 2])?)?;
        let ours = head.forward_gathered(&x)?;
        let theirs = candle_nn::Linear::new(weight, Some(bias)).forward(&x)?;
        rank.assert_close(&ours, &theirs)?;
        let of = |y: Tensor| gradient(&y.sqr()?.sum_all()?, &x);
        rank.assert_close(&of(ours)?, &of(theirs)?)?;
    }
    Ok(())
}

fn shared_head(rank: &Rank) -> Result {
    let (comm, own) = (&rank.comm, rank.comm.rank());
    let ones = |dims: &[usize]| Var::ones(dims, DType::F32, &rank.device);
    let (weight, bias, x) = (ones(&[1, 1])?, ones(&[1])?, ones(&[1, 1])?);
    let layer = |index| {
        let (weight, bias) = (weight.as_tensor().clone(), bias.as_tensor().clone());
        let shard = Shard {
            dim: 0,
            index,
            count: 2,
        };
        ColumnParallelLinear::from_shard(comm, weight, Some(bias), shard)
    };
    // The ranks use their heads 1, 4 and 2 times, and the first and the last share one.
    let key = layer(own % 2)?;
    let gradients = (key.forward(&x)? * [1.0, 4.0, 2.0][own])?
        .sum_all()?
        .backward()?;
    let of_head = [3.0, 4.0, 3.0][own];
    for (variable, expected) in [(&weight, of_head), (&bias, of_head), (&x, 7.0)] {
        let actual = gradients.get(variable).ok_or("no gradient")?;
        rank.assert_close(actual, &(variable.as_tensor() * expected)?)?;
    }
    assert_fails(key.forward_gathered(&x), "outputs would repeat");
    assert_fails(layer(2), "below its count");
    Ok(())
}

fn variables(rank: &Rank) -> Result {
    let (comm, own, map) = (&rank.comm, rank.comm.rank(), VarMap::new());
    let named = |number: usize| {
        let start = Init::Const((number + 100 * own) as f64);
        map.get(2, &format!("v{number}"), start, DType::F32, &rank.device)
    };
    let all = (0..12)
        .map(named)
        .collect::<candle_core::Result<Vec<_>>>()?;
    let filled = |value: usize| Tensor::full(value as f32, 2, &rank.device);
    nccl_candle::broadcast_variables(comm, &map, 1)?;
    for (number, variable) in all.iter().enumerate() {
        rank.assert_close(variable, &filled(number + 100)?)?;
    }

    // No rank uses the last variable, and only rank 0 the one before it.
    let mut loss = if own == 0 {
        (&all[10] * 33.0)?
    } else {
        filled(0)?
    };
    for (number, variable) in all[..10].iter().enumerate() {
        loss = (loss + variable * (number + own) as f64)?;
    }
    let mut gradients = loss.sum_all()?.backward()?;
    nccl_candle::average_gradients(comm, &map, &mut gradients)?;
    for (number, variable) in all[..11].iter().enumerate() {
        rank.assert_close(
            gradients.get(variable).ok_or("no gradient")?,
            &filled(number + 1)?,
        )?;
    }
    assert!(gradients.get(&all[11]).is_none());
    Ok(())
}

/// Rank 0 differs from the others. Each error must say how, and give a line of this file.
fn mismatches(rank: &Rank) -> Result {
    let is_odd = rank.comm.rank() == 0;
    let (x, name) = match is_odd {
        true => (rank.noise(0, &[3, 6])?, "left"),
        false => (rank.noise(0, &[6, 3])?, "right"),
    };
    let (square, row) = (rank.noise(0, &[3, 3])?, rank.noise(0, &[3])?);
    let batch = x.reshape(if is_odd { (2, 3, 3) } else { (3, 2, 3) })?;
    let map = VarMap::new();
    map.get(2, name, Init::Const(0.0), DType::F32, &rank.device)?;
    let mut gradients = map.all_vars()[0].sum_all()?.backward()?;

    let check = |text: &str, call: &mut dyn FnMut(&Comm) -> candle_core::Result<()>| -> Result {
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
    };
    check("[3, 6]", &mut |comm| x.all_reduce(comm, Sum).map(drop))?;
    check("[3, 6]", &mut |comm| x.all_gather(comm, 0).map(drop))?;
    check("[3, 6]", &mut |comm| x.broadcast_from(comm, 0).map(drop))?;
    check("[3, 6]", &mut |comm| match comm.rank() {
        0 => x.send(comm, 1),
        1 => nccl_candle::recv(comm, 0, (6, 3), DType::F32, &rank.device).map(drop),
        _ => Ok(()),
    })?;
    check("along 1", &mut |comm| {
        square
            .reduce_scatter(comm, usize::from(is_odd), Sum)
            .map(drop)
    })?;
    check("[2, 3, 3]", &mut |comm| {
        batch
            .all_reduce_add_rms_norm(comm, &batch, &row, 0.1)
            .map(drop)
    })?;
    check("[2, 3, 3]", &mut |comm| {
        RowParallelLinear::new(comm, square.clone(), None)
            .forward(&batch)
            .map(drop)
    })?;
    check("[2, 3, 3]", &mut |comm| {
        ColumnParallelLinear::new(comm, square.clone(), None)
            .forward_gathered(&batch)
            .map(drop)
    })?;
    check("left", &mut |comm| {
        row.all_reduce(&comm.labelled(name), Sum).map(drop)
    })?;
    check("left", &mut |comm| {
        nccl_candle::broadcast_variables(comm, &map, 0)
    })?;
    check("left", &mut |comm| {
        nccl_candle::average_gradients(comm, &map, &mut gradients)
    })
}
