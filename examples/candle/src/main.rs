//! A candle MLP layer whose hidden units are shared out among the ranks, checked against the
//! whole layer. Run it under mpirun, srun or torchrun; it needs a GPU.
#![forbid(unsafe_code)]

mod all_reduce;

use all_reduce::AllReduce;
use candle_core::{DType, Device, Tensor};
use nccl::Comm;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const TOKENS: usize = 16;
const WIDTH: usize = 256;
const HIDDEN: usize = 1024;

fn main() -> Result {
    let comm = Comm::from_env()?;
    let device = Device::new_cuda(comm.stream().context().ordinal())?;
    // Every rank draws the same input and weights.
    device.set_seed(1)?;
    let (rank, size) = (comm.rank(), comm.size());
    let first = rank * HIDDEN / size;
    let units = (rank + 1) * HIDDEN / size - first;

    // Each rank's part is rounded before the sum, and bf16 keeps 8 bits.
    for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::BF16, 2e-2)] {
        let random = |shape| Tensor::randn(0_f32, 0.1, shape, &device)?.to_dtype(dtype);
        let x = random((TOKENS, WIDTH))?;
        let (up, down) = (random((WIDTH, HIDDEN))?, random((HIDDEN, WIDTH))?);
        let whole = mlp(&x, &up, &down)?;

        // This rank's columns of the first matrix, and its rows of the second.
        let up = up.narrow(1, first, units)?.contiguous()?;
        let part = mlp(&x, &up, &down.narrow(0, first, units)?)?;
        let all = part.apply_op1_no_bwd(&AllReduce(&comm))?;
        let last = part.get(TOKENS - 1)?.apply_op1_no_bwd(&AllReduce(&comm))?;
        // candle's own waits have no deadline, and cannot tell that a peer has died.
        comm.synchronize()?;

        for (tokens, actual, expected) in [
            ("the last token", last, whole.get(TOKENS - 1)?),
            ("all tokens", all, whole),
        ] {
            let error = relative_error(&actual, &expected)?;
            let report = format!("rank {rank} of {size}: {dtype:?}, {tokens}: error {error:.1e}");
            if error.is_nan() || error > tolerance {
                return Err(format!("{report} is above {tolerance:.0e}").into());
            }
            println!("{report}, which matches the whole layer");
        }
    }
    Ok(comm.close()?)
}

fn mlp(x: &Tensor, up: &Tensor, down: &Tensor) -> candle_core::Result<Tensor> {
    x.matmul(up)?.silu()?.matmul(down)
}

/// The norm of the difference, as a share of the norm of `expected`.
fn relative_error(actual: &Tensor, expected: &Tensor) -> candle_core::Result<f32> {
    let on_host = |x: &Tensor| x.to_device(&Device::Cpu)?.to_dtype(DType::F32);
    let norm = |x: &Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
    let (actual, expected) = (on_host(actual)?, on_host(expected)?);
    Ok(norm(&(actual - &expected)?)? / norm(&expected)?)
}
