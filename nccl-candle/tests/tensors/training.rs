//! Data-parallel training.

use candle_core::{DType, Tensor};
use candle_nn::{Init, VarMap};

use crate::Rank;
use crate::common::Result;

pub fn variables(rank: &Rank) -> Result {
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
