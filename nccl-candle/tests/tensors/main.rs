//! Every call and layer against the same arithmetic on one rank, which can make all ranks' inputs.
//!
//! Three processes share the first GPU. Without the feature `cuda`, and with no GPU, it is emulated.

mod calls;
#[path = "../common/mod.rs"]
mod common;
mod experts;
mod layers;
mod mismatches;
mod training;

use candle_core::{DType, Device, Tensor, Var};
use nccl::Comm;

use common::Result;

const RANKS: usize = 3;
const TESTS: &[fn(&Rank) -> Result] = &[
    calls::collectives,
    calls::messages,
    calls::norm,
    calls::refusals,
    calls::fp8_moves,
    calls::named_tensors,
    experts::match_one_rank,
    experts::refusals,
    layers::layers,
    layers::quantized_layers,
    layers::padded_layers,
    layers::shared_head,
    layers::shared_head_made_with_new,
    training::matches_one_rank,
    training::averages_mixed_types,
    training::refusals,
    mismatches::shapes,
    mismatches::bucket_sizes,
    mismatches::calls_by_candle,
    mismatches::loops_in_each_ranks_own_order,
    mismatches::one_call_carries_label_and_shape,
];

fn main() -> Result {
    if !cfg!(feature = "cuda") {
        nccl_emulator::install_if_no_gpu();
    }
    let builder = Comm::builder().timeout(std::time::Duration::from_secs(60));
    builder.spawn_processes_on(&[0; RANKS], |comm| {
        let device = nccl_candle::device(&comm)?;
        let rank = Rank { comm, device };
        for test in TESTS {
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
