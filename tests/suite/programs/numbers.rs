//! Elements as bit patterns, so that the reference needs no generics.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use nccl::{DataType, Element};

pub trait Bits: Element {
    fn from_pattern(bits: u64) -> Self;
    fn pattern(self) -> u64;
}

macro_rules! patterns {
    (integers: $($integer:ty = $unsigned:ty),*; floats: $($float:ty),*) => {
        $(impl Bits for $integer {
            fn from_pattern(bits: u64) -> Self { bits as Self }
            fn pattern(self) -> u64 { (self as $unsigned).into() }
        })*
        $(impl Bits for $float {
            fn from_pattern(bits: u64) -> Self { Self::from_bits(bits as _) }
            fn pattern(self) -> u64 { self.to_bits().into() }
        })*
    };
}

patterns! {
    integers: i8 = u8, u8 = u8, i32 = u32, u32 = u32, i64 = u64, u64 = u64;
    floats: f16, bf16, f32, f64, F8E4M3, F8E5M2
}

#[derive(Clone, Copy)]
pub enum Kind {
    Integer { signed: bool },
    Float(Float),
}

#[derive(Clone, Copy)]
pub struct Float {
    /// Every integer up to 2 to this power is exact.
    pub precision: u32,
    pub encode: fn(f64) -> u64,
    pub decode: fn(u64) -> f64,
}

pub fn kind(data_type: DataType) -> Kind {
    macro_rules! float {
        ($type:ty, $precision:literal, $narrow:expr, $widen:expr) => {
            Kind::Float(Float {
                precision: $precision,
                encode: |value| $narrow(value).pattern(),
                decode: |bits| $widen(<$type>::from_pattern(bits)),
            })
        };
    }
    match data_type {
        DataType::I8 | DataType::I32 | DataType::I64 => Kind::Integer { signed: true },
        DataType::U8 | DataType::U32 | DataType::U64 => Kind::Integer { signed: false },
        DataType::F16 => float!(f16, 11, f16::from_f64, f16::to_f64),
        DataType::Bf16 => float!(bf16, 8, bf16::from_f64, bf16::to_f64),
        DataType::F32 => float!(f32, 24, |value| value as f32, f64::from),
        DataType::F64 => float!(f64, 53, f64::from, f64::from),
        DataType::F8E4M3 => float!(F8E4M3, 4, F8E4M3::from_f64, |x: F8E4M3| x.to_f64()),
        DataType::F8E5M2 => float!(F8E5M2, 3, F8E5M2::from_f64, |x: F8E5M2| x.to_f64()),
        other => unreachable!("no step is of type {other}"),
    }
}

/// The low bits of `value` that fit the type.
pub fn wrap(data_type: DataType, value: i128) -> u64 {
    value as u64 & (u64::MAX >> (64 - 8 * data_type.size()))
}

pub fn integer(data_type: DataType, signed: bool, bits: u64) -> i128 {
    let unused = 64 - 8 * data_type.size();
    match signed {
        true => ((bits << unused) as i64 >> unused).into(),
        false => bits.into(),
    }
}
