//! Dispatch and combine, forward and backward.

use candle_core::{DType, Tensor, Var};
use nccl::ExpertShape;
use nccl_candle::{Experts, NO_EXPERT};

use crate::common::{Result, assert_fails};
use crate::{RANKS, Rank};

const SHAPE: ExpertShape = ExpertShape {
    experts: 2 * RANKS,
    top_k: 2,
    hidden: 5,
    max_tokens: 4,
};
const TOKENS: [usize; RANKS] = [4, 0, 3];

/// No token chooses the last rank's experts, and some choose none or one twice.
fn ids(rank: &Rank, from: usize, layer: usize) -> Result<Tensor> {
    let id = |choice: usize| [0, 3, 1, 1, NO_EXPERT, NO_EXPERT, 2][(choice + 2 * from + layer) % 7];
    Ok(
        Tensor::from_iter((0..TOKENS[from] * 2).map(id), &rank.device)?
            .reshape((TOKENS[from], 2))?,
    )
}

/// The weighted sum of some of the experts. It leaves out those that no row chooses, as a sparse layer does.
fn run(
    experts: impl Iterator<Item = usize>,
    matrices: &[Var],
    [x, ids, weights]: [&Tensor; 3],
) -> Result<Tensor> {
    let mut y = x.zeros_like()?;
    for expert in experts {
        let chosen = ids.eq(expert as u32)?.to_dtype(DType::F32)?;
        if chosen.sum_all()?.to_scalar::<f32>()? > 0.0 {
            y = (y + x
                .matmul(&matrices[expert])?
                .tanh()?
                .broadcast_mul(&(chosen * weights)?.sum_keepdim(1)?)?)?;
        }
    }
    Ok(y)
}

/// Two layers share the experts' memory.
pub fn match_one_rank(rank: &Rank) -> Result {
    let (own, experts) = (
        rank.comm.rank(),
        Experts::new(&rank.comm, SHAPE, DType::F32)?,
    );
    let variable = |seed, dims: &[usize]| Result::Ok(Var::from_tensor(&rank.noise(seed, dims)?)?);
    let matrices = (0..SHAPE.experts)
        .map(|expert| variable(expert, &[5, 5]))
        .collect::<Result<Vec<_>>>()?;
    let inputs = |from| {
        Result::Ok((
            variable(10 + from, &[TOKENS[from], 5])?,
            variable(20 + from, &[TOKENS[from], 2])?,
        ))
    };
    let loss = |y: &Tensor, from| Result::Ok((y * rank.noise(30 + from, y.dims())?)?.sum_all()?);

    let (x, weights) = inputs(own)?;
    let mut y = x.as_tensor().clone();
    for layer in 0..2 {
        let received = experts.dispatch(&y, &ids(rank, own, layer)?, &weights)?;
        let results = run(
            experts.own_experts(),
            &matrices,
            [&received.rows, &received.ids, &received.weights],
        )?;
        y = received.combine(&results)?;
    }
    let gradients = loss(&y, own)?.backward()?;

    let mut total = Tensor::new(0_f32, &rank.device)?;
    for from in (0..RANKS).filter(|&from| TOKENS[from] > 0) {
        let (its_x, its_weights) = inputs(from)?;
        let layer = |x: Tensor, layer| {
            run(
                0..SHAPE.experts,
                &matrices,
                [&x, &ids(rank, from, layer)?, &its_weights],
            )
        };
        let expected = (0..2).try_fold(its_x.as_tensor().clone(), layer)?;
        total = (total + loss(&expected, from)?)?;
        if from == own {
            rank.assert_close(&y, &expected)?;
            let alone = loss(&expected, from)?.backward()?;
            for (ours, theirs) in [(&x, &its_x), (&weights, &its_weights)] {
                rank.assert_close(
                    gradients.get(ours).ok_or("no gradient")?,
                    alone.get(theirs).ok_or("no gradient")?,
                )?;
            }
        }
    }
    let expected = total.backward()?;
    for matrix in &matrices[experts.own_experts()] {
        assert_eq!(gradients.get(matrix).is_some(), own + 1 < RANKS);
        if let Some(gradient) = gradients.get(matrix) {
            rank.assert_close(gradient, expected.get(matrix).ok_or("no gradient")?)?;
        }
    }
    Ok(rank.comm.synchronize()?)
}

pub fn refusals(rank: &Rank) -> Result {
    assert_fails(
        Experts::new(&rank.comm, SHAPE, DType::F64),
        "f32, f16 or bf16, not F64",
    );
    let experts = Experts::new(&rank.comm, SHAPE, DType::F32)?;
    let (x, ids, weights) = (
        rank.noise(0, &[4, 5])?,
        ids(rank, 0, 0)?,
        rank.noise(1, &[4, 2])?,
    );
    assert_fails(
        experts.dispatch(&x.t()?, &ids, &weights),
        "`x` as [5, 5] of F32, but it is [5, 4] of F32",
    );
    assert_fails(
        experts.dispatch(&x, &weights, &weights),
        "`ids` as [4, 2] of U32",
    );
    assert_fails(experts.dispatch(&x, &ids, &x), "`weights` as [4, 2]");
    let [more_x, more_ids, more_weights] = [&x, &ids, &weights].map(|tensor| tensor.repeat((2, 1)));
    assert_fails(
        experts.dispatch(&more_x?, &more_ids?, &more_weights?),
        "holds 8 tokens, but `max_tokens` is 4",
    );
    assert_fails(
        experts.dispatch(&x, &ids, &weights)?.combine(&x),
        "`y` as [12, 5]",
    );
    Ok(rank.comm.synchronize()?)
}
