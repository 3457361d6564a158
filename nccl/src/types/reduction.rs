//! The ways to combine the ranks' elements.

use nccl_sys::ncclRedOp_t;

use super::element::{DataType, Element};
use super::raw_buffer::Untyped;

/// How a reduction combines the ranks' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ncclRedOp_t")]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    #[doc(alias = "ncclSum")]
    Sum,
    /// The product. Integers wrap.
    #[doc(alias = "ncclProd")]
    Prod,
    /// The least element. NaN only where every rank has one.
    #[doc(alias = "ncclMin")]
    Min,
    /// The greatest element. NaN only where every rank has one.
    #[doc(alias = "ncclMax")]
    Max,
    /// The sum divided by the number of ranks. Integers round towards zero.
    #[doc(alias = "ncclAvg")]
    Avg,
}

/// A sum in which this rank's elements are first multiplied by its own factor.
///
/// ```
/// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
/// let mut gradient = comm.stream().clone_htod(&[[4.0], [8.0]][comm.rank()])?;
/// let share_of_batch = [0.25, 0.75][comm.rank()];
/// comm.all_reduce_in_place(&mut gradient, PreMulSum(share_of_batch))?;
/// comm.synchronize()?;
/// assert_eq!(comm.stream().clone_dtoh(&gradient)?, [7.0]);
/// # comm.synchronize() }).unwrap();
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(alias("ncclRedOpCreatePreMulSum", "ncclRedOpDestroy"))]
pub struct PreMulSum<T>(pub T);

/// A [`ReduceOp`] or a [`PreMulSum`] for elements of type `T`. Sealed.
pub trait Reduction<T>: Into<Operator> + Copy + Sealed {}

impl<T> Reduction<T> for ReduceOp {}
impl<T: Element> Reduction<T> for PreMulSum<T> {}
impl<T: Element> Reduction<Untyped> for PreMulSum<T> {}

pub trait Sealed {}
impl Sealed for ReduceOp {}
impl<T> Sealed for PreMulSum<T> {}

/// A [`Reduction`] without its type.
#[derive(Clone, Copy, Debug)]
pub enum Operator {
    Plain(ReduceOp),
    PreMulSum {
        factor: [u8; 8],
        data_type: DataType,
    },
}

impl Operator {
    /// What NCCL makes of `Avg` for a float of up to 32 bits: each term times 1 / `ranks` in that type.
    pub(crate) fn average(data_type: DataType, ranks: usize) -> Option<Self> {
        let (mantissa_bits, bias) = match data_type {
            DataType::F32 => (23, 127),
            DataType::F16 => (10, 15),
            DataType::Bf16 => (7, 127),
            DataType::F8E4M3 => (3, 7),
            DataType::F8E5M2 => (2, 15),
            _ => return None,
        };
        let exponent = (-(ranks.next_power_of_two().ilog2() as i32)).max(1 - bias);
        let steps = (2_f64.powi(mantissa_bits - exponent) / ranks as f64).round_ties_even();
        // A normal number's leading one adds the last 1 to the exponent.
        let bits = (((exponent + bias - 1) as u64) << mantissa_bits) + steps as u64;
        let factor = bits.to_le_bytes();
        Some(Self::PreMulSum { factor, data_type })
    }

    #[inline]
    pub(crate) fn plain(self) -> Option<ReduceOp> {
        match self {
            Self::Plain(op) => Some(op),
            Self::PreMulSum { .. } => None,
        }
    }

    pub(crate) fn scales(self) -> bool {
        matches!(self, Self::PreMulSum { .. } | Self::Plain(ReduceOp::Avg))
    }

    /// Whether a reduction with it takes several NCCL calls.
    #[inline]
    pub(crate) fn is_compound(self) -> bool {
        matches!(self, Self::PreMulSum { .. })
    }

    #[inline]
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Plain(op) => op.describe().0,
            Self::PreMulSum { .. } => "pre_mul_sum",
        }
    }
}

impl ReduceOp {
    #[inline]
    pub(crate) fn raw(self) -> ncclRedOp_t {
        self.describe().1
    }

    #[inline]
    fn describe(self) -> (&'static str, ncclRedOp_t) {
        match self {
            Self::Sum => ("sum", ncclRedOp_t::ncclSum),
            Self::Prod => ("prod", ncclRedOp_t::ncclProd),
            Self::Min => ("min", ncclRedOp_t::ncclMin),
            Self::Max => ("max", ncclRedOp_t::ncclMax),
            Self::Avg => ("avg", ncclRedOp_t::ncclAvg),
        }
    }
}

impl From<ReduceOp> for Operator {
    fn from(op: ReduceOp) -> Self {
        Self::Plain(op)
    }
}

impl<T: Element> From<PreMulSum<T>> for Operator {
    fn from(PreMulSum(value): PreMulSum<T>) -> Self {
        let mut factor = [0; 8];
        factor[..size_of::<T>()].copy_from_slice(T::nccl_bytes(&mut [value]));
        Self::PreMulSum {
            factor,
            data_type: T::DATA_TYPE,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_average_has_the_nearest_factor() {
        let bits = |data_type, ranks| match Operator::average(data_type, ranks) {
            Some(Operator::PreMulSum { factor, .. }) => u64::from_le_bytes(factor),
            other => panic!("{other:?}"),
        };
        for ranks in 2..5000 {
            let expected = (1.0 / ranks as f32).to_bits();
            assert_eq!(bits(DataType::F32, ranks), u64::from(expected));
        }
        for (data_type, ranks, expected) in [
            (DataType::F16, 3, 0x3555),
            (DataType::Bf16, 3, 0x3eab),
            (DataType::F8E4M3, 3, 0x2b),
            (DataType::F8E5M2, 3, 0x35),
            // Subnormal.
            (DataType::F16, 1 << 15, 0x200),
            (DataType::F8E4M3, 100, 5),
        ] {
            assert_eq!(bits(data_type, ranks), expected, "{data_type:?}");
        }
    }
}
