//! The parallel linear layers.

use candle_core::{DType, Device, Module, Tensor, Var};
use nccl_candle::{Checkpoint, ColumnParallelLinear, RowParallelLinear, Shard};

use crate::common::{Result, assert_fails};
use crate::{Rank, gradient};

pub fn layers(rank: &Rank) -> Result {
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

pub fn quantized_layers(rank: &Rank) -> Result {
    let (comm, file) = (&rank.comm, tempfile::NamedTempFile::new()?);
    let tensors = [
        ("fp8.weight", DType::F8E4M3),
        ("fp8.weight_scale", DType::F32),
        ("scaled.weight", DType::BF16),
        ("scaled.weight_scale", DType::F32),
        ("adapted.weight", DType::F32),
        ("adapted.lora_A.weight", DType::F32),
        ("scale.weight", DType::F32),
        ("packed.qweight", DType::I32),
    ];
    let tensors =
        tensors.map(|(name, dtype)| Ok((name, Tensor::zeros((3, 3), dtype, &Device::Cpu)?)));
    candle_core::safetensors::save(&tensors.into_iter().collect::<Result<_>>()?, &file)?;
    let checkpoint = Checkpoint::open(&file, DType::F32, &rank.device)?;
    for (name, cause) in [
        ("fp8", "is F8_E4M3"),
        ("packed", "packed.qweight"),
        ("scaled", "scaled.weight_scale"),
        ("adapted", "adapted.lora_A.weight"),
    ] {
        assert_fails(ColumnParallelLinear::load(comm, &checkpoint, name), cause);
        assert_fails(
            ColumnParallelLinear::load_padded(comm, &checkpoint, name),
            cause,
        );
        assert_fails(RowParallelLinear::load(comm, &checkpoint, name), cause);
    }
    // Another layer's name may start with this one's.
    let plain = ColumnParallelLinear::load(comm, &checkpoint, "scale")?;
    assert_eq!(plain.forward(&rank.noise(0, &[2, 3])?)?.dims(), [2, 1]);
    Ok(())
}

pub fn padded_layers(rank: &Rank) -> Result {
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

pub fn shared_head(rank: &Rank) -> Result {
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

pub fn shared_head_made_with_new(rank: &Rank) -> Result {
    let (comm, own) = (&rank.comm, rank.comm.rank());
    let x = rank.noise(0, &[1, 2])?;
    let train = |layer: &ColumnParallelLinear, variable: &Var| {
        gradient(&layer.forward(&x)?.sum_all()?, variable)
    };
    let new = |weight: &Var| ColumnParallelLinear::new(comm, weight.as_tensor().clone(), None);
    let weight = Var::from_tensor(&rank.noise(own % 2, &[1, 2])?)?;
    let layer = new(&weight);
    for _ in 0..2 {
        assert_fails(train(&layer, &weight), "ranks 0 and 2 have the same weight");
    }
    let bias = Var::zeros(1, DType::F32, &rank.device)?;
    let frozen = ColumnParallelLinear::new(comm, weight.detach(), Some(bias.as_tensor().clone()));
    assert_fails(train(&frozen, &bias), "from_shard");

    // Equal values in different rows are fine if the program says so, or if they are zeros.
    let (values, shard) = (weight.as_tensor().clone(), Shard::of(comm, 0));
    let layer = ColumnParallelLinear::from_shard(comm, values, None, shard)?;
    rank.assert_close(&train(&layer, &weight)?, &x)?;
    let zeros = Var::zeros((1, 2), DType::F32, &rank.device)?;
    let layer = new(&zeros);
    rank.assert_close(&train(&layer, &zeros)?, &x)?;
    // Only the first backward pass compares.
    zeros.set(&x)?;
    rank.assert_close(&train(&layer, &zeros)?, &x)
}
