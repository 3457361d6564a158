//! Calls on all of a model's variables, which the ranks pair by name.

use std::collections::BTreeMap;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{Result, Var};
use candle_nn::VarMap;
use nccl::{Comm, ReduceOp};

use crate::storage::failed;
use crate::tensor::TensorExt;

/// `VarMap::all_vars` has another order on each rank.
fn sorted(variables: &VarMap) -> BTreeMap<String, Var> {
    let map = variables
        .data()
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    map.clone().into_iter().collect()
}

/// Sets each variable to `root`'s of the same name. Collective.
///
/// # Errors
/// As [`TensorExt::broadcast_from`]. The ranks must have the same names and shapes.
#[track_caller]
pub fn broadcast_variables(comm: &Comm, variables: &VarMap, root: usize) -> Result<()> {
    for (name, variable) in sorted(variables) {
        variable.set(
            &variable
                .detach()
                .broadcast_from(&comm.labelled(name), root)?,
        )?;
    }
    Ok(())
}

/// Replaces each variable's gradient with its average over the ranks. Collective.
///
/// A rank whose loss did not use a variable counts with zeros. A variable that no rank used stays
/// without a gradient. To learn which those are, this waits for the ranks.
///
/// # Errors
/// As [`TensorExt::all_reduce`]. The ranks must have the same names and shapes.
#[track_caller]
pub fn average_gradients(comm: &Comm, variables: &VarMap, gradients: &mut GradStore) -> Result<()> {
    let variables = sorted(variables);
    let is_used = |variable: &Var| u8::from(gradients.get(variable).is_some());
    let used = Vec::from_iter(variables.values().map(is_used));
    let used = comm
        .all_reduce_scalars(used, ReduceOp::Max)
        .map_err(failed)?;
    for ((name, variable), _) in variables.iter().zip(used).filter(|(_, used)| *used != 0) {
        let own = match gradients.get(variable) {
            Some(gradient) => gradient.detach(),
            None => variable.zeros_like()?,
        };
        gradients.insert(
            variable,
            own.all_reduce(&comm.labelled(name), ReduceOp::Avg)?,
        );
    }
    Ok(())
}
