//! Telling apart tensors that have one shape and no label.
//!
//! A loop over a hash map, such as `VarMap::all_vars`, has another order on each rank. Tensors' ids
//! differ between ranks too, but ranks that run one program make their tensors in one order. So each
//! call says how many earlier calls took a tensor that was made later. Two orders of the same tensors
//! differ in at least one of those counts. A tensor that was just computed always counts 0.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use candle_core::{DType, Shape, Tensor};
use nccl::Comm;

/// How many calls are remembered. Hash maps that agree on so many counts do not occur.
const CALLS: usize = 64;

#[derive(Default)]
struct Recent(Mutex<VecDeque<(u64, DType, Shape)>>);

/// The end of a call's label. It shows as nothing if the count is 0.
pub(crate) struct Age(usize);

impl Age {
    /// For a reduction, whose input may be a gradient. Nothing marks a gradient as one.
    pub(crate) fn of(comm: &Comm, x: &Tensor) -> Self {
        let (None, Some(own)) = (comm.label(), number(x)) else {
            return Self(0);
        };
        let recent = comm.attached::<Recent>();
        let mut recent = recent.0.lock().unwrap_or_else(PoisonError::into_inner);
        // A call that one rank had to repeat must count once.
        recent.retain(|(number, ..)| *number != own);
        let is_newer = |(number, dtype, shape): &&(u64, DType, Shape)| {
            *number > own && *dtype == x.dtype() && shape == x.shape()
        };
        let newer = recent.iter().filter(is_newer).count();
        recent.truncate(CALLS - 1);
        recent.push_front((own, x.dtype(), x.shape().clone()));
        Self(newer)
    }

    /// For other calls, where ranks often have tensors of different origins.
    pub(crate) fn of_variable(comm: &Comm, x: &Tensor) -> Self {
        match x.is_variable() {
            true => Self::of(comm, x),
            false => Self(0),
        }
    }
}

/// candle numbers tensors as it makes them, and shows the number only in `Debug`.
fn number(x: &Tensor) -> Option<u64> {
    let id = format!("{:?}", x.id());
    id.trim_matches(|c: char| !c.is_ascii_digit()).parse().ok()
}

impl fmt::Display for Age {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            0 => Ok(()),
            newer => write!(
                f,
                ", older than {newer} like it in earlier calls. The ranks seem to take tensors in \
                 different orders: use DataParallel, or pass comm.labelled(name)"
            ),
        }
    }
}
