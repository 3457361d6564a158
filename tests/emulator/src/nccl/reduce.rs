//! Data types and reduction operators.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use super::comm::{Claim, Comm};
use super::status::{Status, refuse};
use super::{Result, call, require};
use crate::boundary::{Handle, Ptr};
use crate::cuda::heap::Span;
use crate::settings::SETTINGS;

const BUILT_IN_OPERATORS: u32 = 5;

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct DataType(pub u32);

impl DataType {
    pub const BYTE: Self = Self(1);

    pub fn size(self) -> Result<usize> {
        match self.0 {
            0 | 1 => Ok(1),
            6 | 9 => Ok(2),
            2 | 3 | 7 => Ok(4),
            4 | 5 | 8 => Ok(8),
            10 | 11 if SETTINGS.version >= 22403 => Ok(1),
            other => refuse(Status::INVALID_ARGUMENT, &format!("invalid type {other}")),
        }
    }

    pub fn is_float(self) -> bool {
        self.0 >= 6
    }

    /// Any float but `f64`.
    pub fn is_short_float(self) -> bool {
        self.is_float() && self.0 != 8
    }
}

#[derive(Clone)]
pub enum Scalar {
    Host(Vec<u8>),
    /// Read when the kernel runs.
    Device(Span),
}

#[derive(Clone)]
pub enum Operator {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    PreMulSum(Scalar),
}

trait Number: Copy {
    fn load(bytes: &[u8]) -> Self;
    fn store(self, bytes: &mut [u8]);
    fn apply(self, operator: &Operator, other: Self) -> Self;
    /// An average scales floats before the sum, and divides integers after it.
    fn before_average(self, _ranks: usize) -> Self {
        self
    }
    fn after_average(self, _ranks: usize) -> Self {
        self
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn load(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().unwrap())
            }
            fn store(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
            fn apply(self, operator: &Operator, other: Self) -> Self {
                match operator {
                    Operator::Prod => self.wrapping_mul(other),
                    Operator::Max => self.max(other),
                    Operator::Min => self.min(other),
                    _ => self.wrapping_add(other),
                }
            }
            fn after_average(self, ranks: usize) -> Self {
                (i128::from(self) / ranks as i128) as Self
            }
        }
    )*};
}
integers!(i8, u8, i32, u32, i64, u64);

/// Each step is done in `$wide` and rounded back.
macro_rules! floats {
    ($($type:ty: $bits:ty, $wide:ty, $widen:expr, $narrow:expr;)*) => {$(
        impl Number for $type {
            fn load(bytes: &[u8]) -> Self {
                Self::from_bits(<$bits>::from_ne_bytes(bytes.try_into().unwrap()))
            }
            fn store(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_bits().to_ne_bytes());
            }
            fn apply(self, operator: &Operator, other: Self) -> Self {
                let (left, right): ($wide, $wide) = ($widen(self), $widen(other));
                $narrow(match operator {
                    Operator::Prod => left * right,
                    Operator::Max => left.max(right),
                    Operator::Min => left.min(right),
                    _ => left + right,
                })
            }
            fn before_average(self, ranks: usize) -> Self {
                self.apply(&Operator::Prod, $narrow(1.0 / ranks as $wide))
            }
        }
    )*};
}
floats! {
    f32: u32, f32, f32::from, f32::from;
    f64: u64, f64, f64::from, f64::from;
    f16: u16, f32, f16::to_f32, f16::from_f32;
    bf16: u16, f32, bf16::to_f32, bf16::from_f32;
    F8E4M3: u8, f32, |value: F8E4M3| value.to_f32(), F8E4M3::from_f32;
    F8E5M2: u8, f32, |value: F8E5M2| value.to_f32(), F8E5M2::from_f32;
}

macro_rules! for_type {
    ($data_type:expr, $object:ident.$method:ident $arguments:tt) => {
        for_type!($data_type, $object.$method $arguments,
            0 i8, 1 u8, 2 i32, 3 u32, 4 i64, 5 u64, 6 f16, 7 f32, 8 f64, 9 bf16, 10 F8E4M3, 11 F8E5M2)
    };
    ($data_type:expr, $object:ident.$method:ident $arguments:tt, $($code:literal $type:ty),*) => {
        match $data_type.0 {
            $($code => $object.$method::<$type> $arguments,)*
            _ => unreachable!("the type was checked when the call was made"),
        }
    };
}

fn map<T: Number>(bytes: &mut [u8], change: impl Fn(T) -> T) {
    for element in bytes.chunks_exact_mut(size_of::<T>()) {
        change(T::load(element)).store(element);
    }
}

impl Operator {
    pub fn resolve(comm: &Comm, code: u32, data_type: DataType) -> Result<Self> {
        if code < BUILT_IN_OPERATORS {
            return Ok(
                [Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg][code as usize].clone(),
            );
        }
        if comm.size() == 1 && data_type.0 >= nccl_sys::ncclDataType_t::ncclFloat8e4m3.0 {
            return refuse(Status::INVALID_ARGUMENT, "one rank cannot scale fp8");
        }
        match comm.state().operators.get(slot(comm, code)) {
            Some(Some((own_type, scalar))) if *own_type == data_type => {
                Ok(Self::PreMulSum(scalar.clone()))
            }
            _ => refuse(
                Status::INVALID_ARGUMENT,
                "the operator is not this communicator's, or is for another type",
            ),
        }
    }

    /// Scales a rank's own input, where the operator asks for it.
    pub fn prepare(&self, data_type: DataType, input: &mut [u8], ranks: usize) {
        for_type!(data_type, self.prepare_as(input, ranks))
    }

    fn prepare_as<T: Number>(&self, input: &mut [u8], ranks: usize) {
        let factor = match self {
            Self::Avg => return map(input, |value: T| value.before_average(ranks)),
            Self::PreMulSum(Scalar::Host(bytes)) => T::load(bytes),
            Self::PreMulSum(Scalar::Device(span)) => T::load(&span.read()),
            _ => return,
        };
        map(input, |value: T| value.apply(&Self::Prod, factor));
    }

    /// Reduces in rank order, so that every rank gets the same bits.
    pub fn combine(&self, data_type: DataType, pieces: &[&[u8]], ranks: usize) -> Vec<u8> {
        for_type!(data_type, self.combine_as(pieces, ranks))
    }

    fn combine_as<T: Number>(&self, pieces: &[&[u8]], ranks: usize) -> Vec<u8> {
        let (mut result, size) = (pieces[0].to_vec(), size_of::<T>());
        for piece in &pieces[1..] {
            for (total, next) in result.chunks_exact_mut(size).zip(piece.chunks_exact(size)) {
                T::load(total).apply(self, T::load(next)).store(total);
            }
        }
        if let Self::Avg = self {
            map(&mut result, |value: T| value.after_average(ranks));
        }
        result
    }
}

/// The handle of a communicator's first operator. It differs from one communicator to the next.
fn first_handle(comm: &Comm) -> u32 {
    BUILT_IN_OPERATORS + (comm.inbox.id >> 34) as u32
}

fn slot(comm: &Comm, code: u32) -> usize {
    code.wrapping_sub(first_handle(comm)) as usize
}

pub extern "C" fn ncclRedOpCreatePreMulSum(
    out: Ptr<u32>,
    scalar: Ptr<u8>,
    data_type: DataType,
    on_host: u32,
    comm: Handle,
) -> Status {
    call("ncclRedOpCreatePreMulSum", || {
        let (comm, size) = (Claim::ready(comm)?, data_type.size()?);
        let scalar = match on_host {
            0 => Scalar::Device(Span::new(
                "PreMulSum scalar",
                comm.device,
                scalar.address(),
                size,
            )),
            _ => Scalar::Host(scalar.read(size)),
        };
        let operators = &mut comm.state().operators;
        let free = operators
            .iter()
            .position(Option::is_none)
            .unwrap_or(operators.len());
        operators.resize(operators.len().max(free + 1), None);
        operators[free] = Some((data_type, scalar));
        out.set(first_handle(&comm) + free as u32);
        Ok(())
    })
}

pub extern "C" fn ncclRedOpDestroy(code: u32, comm: Handle) -> Status {
    call("ncclRedOpDestroy", || {
        let comm = Claim::any(comm)?;
        let removed = comm
            .state()
            .operators
            .get_mut(slot(&comm, code))
            .and_then(Option::take);
        require(removed.is_some(), "the operator is not this communicator's")
    })
}
