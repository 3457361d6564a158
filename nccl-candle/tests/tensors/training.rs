//! Data-parallel training.

use candle_core::{DType, Module, Tensor};
use candle_nn::{AdamW, Init, Optimizer, VarBuilder, VarMap};
use nccl_candle::DataParallel;

use crate::common::{Result, assert_fails};
use crate::{RANKS, Rank};

/// Two layers, and an expert that only the rows of rank 1 use.
struct Model {
    map: VarMap,
    layers: [candle_nn::Linear; 3],
}

impl Model {
    fn new(rank: &Rank, seed: usize) -> Result<Self> {
        let mut map = VarMap::new();
        let builder = VarBuilder::from_varmap(&map, DType::F32, &rank.device);
        let layer = |name| candle_nn::linear(4, 4, builder.pp(name));
        let (layers, _) = (
            [layer("a")?, layer("b")?, layer("expert")?],
            layer("unused")?,
        );
        for (number, name) in ["a", "b", "expert", "unused"].into_iter().enumerate() {
            map.set_one(
                format!("{name}.weight"),
                rank.noise(seed + number, &[4, 4])?,
            )?;
            map.set_one(format!("{name}.bias"), rank.noise(seed + 2 * number, &[4])?)?;
        }
        Ok(Self { map, layers })
    }

    fn loss(&self, rank: &Rank, step: usize, part: usize) -> Result<Tensor> {
        let [first, second, expert] = &self.layers;
        let mut hidden = first
            .forward(&rank.noise(7 * step + part, &[2, 4])?)?
            .tanh()?;
        if part == 1 {
            hidden = expert.forward(&hidden)?;
        }
        Ok(second.forward(&hidden)?.sqr()?.mean_all()?)
    }

    fn weights(&self) -> Result<Tensor> {
        let variables = self.map.data().lock().map_err(|error| error.to_string())?;
        let sorted = std::collections::BTreeMap::from_iter(variables.iter());
        let flat = sorted.values().map(|variable| variable.flatten_all());
        Ok(Tensor::cat(
            &flat.collect::<candle_core::Result<Vec<_>>>()?,
            0,
        )?)
    }
}

pub fn matches_one_rank(rank: &Rank) -> Result {
    const STEPS: usize = 4;
    let whole = Model::new(rank, 0)?;
    let mut optimizer = AdamW::new_lr(whole.map.all_vars(), 0.1)?;
    for step in 0..STEPS {
        let losses = (0..RANKS).map(|part| whole.loss(rank, step, part));
        let loss = Tensor::stack(&losses.collect::<Result<Vec<_>>>()?, 0)?.mean_all()?;
        optimizer.backward_step(&loss)?;
    }
    // Each gradient alone, a few together, and all together.
    for bytes in [0, 100, usize::MAX] {
        let model = Model::new(rank, 10 * rank.comm.rank())?;
        let parallel = DataParallel::new(&rank.comm, &model.map)?.bucket_bytes(bytes);
        let mut optimizer = AdamW::new_lr(model.map.all_vars(), 0.1)?;
        for step in 0..STEPS {
            let loss = model.loss(rank, step, rank.comm.rank())?;
            optimizer.step(&parallel.backward(&loss)?)?;
        }
        rank.assert_close(&model.weights()?, &whole.weights()?)?;
    }
    Ok(())
}

/// AdamW would hide a wrong scale.
pub fn averages_mixed_types(rank: &Rank) -> Result {
    let (map, own) = (VarMap::new(), rank.comm.rank());
    let kinds = [
        (DType::F32, &[2, 3][..]),
        (DType::F64, &[]),
        (DType::F32, &[1]),
        (DType::F64, &[2]),
    ];
    let (mut variables, mut loss) = (Vec::new(), Tensor::new(0_f32, &rank.device)?);
    for (number, (dtype, dims)) in kinds.into_iter().enumerate() {
        let variable = map.get(
            dims,
            &number.to_string(),
            Init::Const(1.0),
            dtype,
            &rank.device,
        )?;
        let term = (variable.sum_all()? * (number + own + 1) as f64)?;
        loss = (loss + term.to_dtype(DType::F32)?)?;
        variables.push(variable);
    }
    let unused = map.get(2, "unused", Init::Const(1.0), DType::F32, &rank.device)?;
    let gradients = DataParallel::new(&rank.comm, &map)?.backward(&loss)?;
    for (number, variable) in variables.iter().enumerate() {
        let gradient = gradients.get(variable).ok_or("no gradient")?;
        rank.assert_close(gradient, &(variable * (number + 2) as f64)?)?;
    }
    assert!(gradients.get(&unused).is_none());
    Ok(())
}

/// Only the last rank is at fault. All must be told, and the communicator must go on.
pub fn refusals(rank: &Rank) -> Result {
    let (comm, is_last) = (&rank.comm, rank.comm.rank() == RANKS - 1);
    let add = |map: &VarMap, (name, dims, dtype): (&str, [usize; 2], DType)| {
        map.get(&dims, name, Init::Const(0.0), dtype, &rank.device)
    };
    let usual = ("w", [2, 3], DType::F32);
    for (odd, text) in [
        (
            Some(("w", [3, 2], DType::F32)),
            "on rank 2, w is f32 [3, 2], but on rank 0 it is f32 [2, 3]",
        ),
        (Some(("w", [2, 3], DType::F64)), "w is f64"),
        (
            Some(("v", [2, 3], DType::F32)),
            "v is f32 [2, 3], but on rank 0 it is missing",
        ),
        (None, "w is missing"),
    ] {
        let map = VarMap::new();
        if let Some(variable) = if is_last { odd } else { Some(usual) } {
            add(&map, variable)?;
        }
        assert_fails(DataParallel::new(comm, &map), text);
    }
    let map = VarMap::new();
    assert_fails(DataParallel::new(comm, &map), "is empty");

    let weight = add(&map, usual)?;
    let (parallel, loss) = (DataParallel::new(comm, &map)?, weight.sum_all()?);
    let mut gradients = loss.backward()?;
    if is_last {
        gradients.insert(&weight, weight.t()?);
    }
    assert_fails(
        parallel.average(&mut gradients),
        "on rank 2, the gradient of w",
    );
    if is_last {
        add(&map, ("late", [1, 1], DType::F32))?;
    }
    assert_fails(parallel.backward(&loss), "on rank 2, late was made after");
    Ok(comm.barrier()?)
}
