//! Training a copy of one model on each rank.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{Error, Result, Tensor, Var, bail};
use candle_nn::VarMap;
use nccl::{Comm, ReduceOp};

use crate::collective::labelled;
use crate::storage::failed;
use crate::tensor::TensorExt;

/// Keeps the ranks' copies of a model equal while each trains on its own part of a batch.
///
/// The ranks pair their variables by name. If each loss is the mean over an equal part of the
/// batch, a step is that of one rank on the whole batch. State that changes without a gradient, such
/// as a batch norm's running mean, stays each rank's own.
pub struct DataParallel {
    comm: Comm,
    map: VarMap,
    variables: BTreeMap<String, Var>,
    bucket_bytes: usize,
}

impl DataParallel {
    /// Sets every rank's variables to rank 0's. Call it once the model is built. Collective.
    ///
    /// # Errors
    /// On all ranks, if their names, shapes or types differ, or if one has no variables or has them
    /// on several devices. Also those of [`Comm::synchronize`].
    #[track_caller]
    pub fn new(comm: &Comm, map: &VarMap) -> Result<Self> {
        let (here, variables) = (comm.called_from(Location::caller()), sorted(map));
        let describe = |(name, variable): (&String, &Var)| {
            let text = format!("{} {:?}", variable.dtype().as_str(), variable.dims());
            (name.clone(), text)
        };
        let own = BTreeMap::from_iter(variables.iter().map(describe));
        let encoded = serde_json::to_vec(&own).map_err(Error::wrap)?;
        let first = (labelled(&here, "variables").broadcast_bytes(&encoded, 0)).map_err(failed)?;
        let first = serde_json::from_slice(&first).map_err(Error::wrap)?;
        fail_together(&here, difference(&own, &first).or(unusable(&variables)))?;

        for (name, variable) in variables.iter().filter(|(_, it)| it.elem_count() > 0) {
            let first = (variable.detach()).broadcast_from(&labelled(&here, name), 0)?;
            variable.set(&first)?;
        }
        comm.synchronize().map_err(failed)?;
        Ok(Self {
            comm: comm.clone(),
            map: map.clone(),
            variables,
            bucket_bytes: 32 << 20,
        })
    }

    /// The most bytes of gradients that go into one all-reduce, by default 32 MiB. A larger gradient
    /// goes alone. All ranks must choose the same.
    #[must_use]
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self {
            bucket_bytes,
            ..self
        }
    }

    /// `loss.backward()`, followed by [`average`](Self::average). Collective.
    ///
    /// # Errors
    /// Those of the two.
    #[track_caller]
    pub fn backward(&self, loss: &Tensor) -> Result<GradStore> {
        let mut gradients = loss.backward()?;
        self.average(&mut gradients)?;
        Ok(gradients)
    }

    /// Replaces each variable's gradient with its average over the ranks, and waits for that, so
    /// `Ok` means that an optimizer may use them. Collective.
    ///
    /// A rank that has no gradient for a variable counts with zeros. If no rank has one, there is
    /// none afterwards either, and the optimizer leaves the variable alone.
    ///
    /// # Errors
    /// On all ranks, if one's `VarMap` has other variables than at the start, or a gradient is unlike
    /// its variable. Also those of [`Comm::synchronize`].
    #[track_caller]
    pub fn average(&self, gradients: &mut GradStore) -> Result<()> {
        let comm = self.comm.called_from(Location::caller());
        let problem = self.changed_map().or_else(|| self.bad_gradient(gradients));
        let has_gradient = |variable: &Var| gradients.get(variable).is_some();
        let flags = (self.variables.values().map(has_gradient)).chain([problem.is_some()]);
        let mut flags = labelled(&comm, "which gradients exist")
            .all_reduce_scalars(Vec::from_iter(flags.map(u8::from)), ReduceOp::Max)
            .map_err(failed)?;
        if flags.pop() == Some(1) {
            fail_together(&comm, problem)?;
        }

        let used = (self.variables.iter().zip(flags))
            .filter(|((_, variable), flag)| *flag == 1 && variable.elem_count() > 0)
            .map(|(named, _)| named);
        for bucket in buckets(used.collect(), self.bucket_bytes) {
            average_bucket(&comm, &bucket, gradients)?;
        }
        comm.synchronize().map_err(failed)
    }

    fn changed_map(&self) -> Option<String> {
        let now = (self.map.data().lock()).unwrap_or_else(PoisonError::into_inner);
        let is_new = |&(name, variable): &(&String, &Var)| {
            (self.variables.get(name)).is_none_or(|known| known.id() != variable.id())
        };
        let (name, _) = now.iter().find(is_new)?;
        Some(format!(
            "{name} was made after `DataParallel::new`. Build the whole model first"
        ))
    }

    fn bad_gradient(&self, gradients: &GradStore) -> Option<String> {
        self.variables.iter().find_map(|(name, variable)| {
            let gradient = gradients.get(variable)?;
            let is_alike = gradient.dims() == variable.dims()
                && gradient.dtype() == variable.dtype()
                && gradient.device().same_device(variable.device());
            (!is_alike).then(|| {
                format!("the gradient of {name} needs its shape, type and device. Convert it")
            })
        })
    }
}

impl fmt::Debug for DataParallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataParallel")
            .field("comm", &self.comm)
            .field("variables", &self.variables.len())
            .field("bucket_bytes", &self.bucket_bytes)
            .finish_non_exhaustive()
    }
}

/// `VarMap::all_vars` has another order on each rank.
fn sorted(map: &VarMap) -> BTreeMap<String, Var> {
    let variables = map.data().lock().unwrap_or_else(PoisonError::into_inner);
    variables.clone().into_iter().collect()
}

/// The first variable whose description differs from rank 0's.
fn difference(own: &BTreeMap<String, String>, first: &BTreeMap<String, String>) -> Option<String> {
    let mut names = own.keys().chain(first.keys());
    let name = names.find(|&name| own.get(name) != first.get(name))?;
    let [own, first] = [own, first].map(|all| all.get(name).map_or("missing", String::as_str));
    Some(format!(
        "{name} is {own}, but on rank 0 it is {first}. Build the same model on all ranks"
    ))
}

fn unusable(variables: &BTreeMap<String, Var>) -> Option<String> {
    let Some((first_name, first)) = variables.first_key_value() else {
        return Some("the `VarMap` is empty. Build the model first".into());
    };
    let mut all = variables.iter();
    let (name, _) = all.find(|(_, other)| !other.device().same_device(first.device()))?;
    Some(format!(
        "{first_name} and {name} are on different devices. Build the model on one"
    ))
}

/// Gives all ranks the first problem that any has, so that none is left waiting for the others.
fn fail_together(comm: &Comm, own: Option<String>) -> Result<()> {
    let all = labelled(comm, "problems").all_gather_bytes(own.unwrap_or_default().as_bytes());
    let mut all = all.map_err(failed)?.into_iter().enumerate();
    if let Some((rank, text)) = all.find(|(_, text)| !text.is_empty()) {
        let text = String::from_utf8_lossy(&text);
        bail!("DataParallel: on rank {rank}, {text}")
    }
    Ok(())
}

type Named<'a> = (&'a String, &'a Var);

/// Each bucket has one type, and at least one variable.
fn buckets(mut variables: Vec<Named<'_>>, most_bytes: usize) -> Vec<Vec<Named<'_>>> {
    variables.sort_by_key(|(name, variable)| (variable.dtype().as_str(), *name));
    let (mut buckets, mut filled) = (Vec::<Vec<Named<'_>>>::new(), 0);
    for named @ (_, variable) in variables {
        let bytes = variable.elem_count() * variable.dtype().size_in_bytes();
        filled += bytes;
        match buckets.last_mut() {
            Some(last) if filled <= most_bytes && last[0].1.dtype() == variable.dtype() => {
                last.push(named);
            }
            _ => {
                buckets.push(vec![named]);
                filled = bytes;
            }
        }
    }
    buckets
}

fn average_bucket(comm: &Comm, bucket: &[Named<'_>], gradients: &mut GradStore) -> Result<()> {
    let flat = |(_, variable): &Named<'_>| match gradients.get(variable) {
        Some(gradient) => gradient.detach().flatten_all(),
        None => variable.zeros_like()?.flatten_all(),
    };
    let own = Tensor::cat(&bucket.iter().map(flat).collect::<Result<Vec<_>>>()?, 0)?;
    let comm = labelled(comm, format_args!("gradients from {} on", bucket[0].0));
    let (average, mut start) = (own.all_reduce(&comm, ReduceOp::Avg)?, 0);
    for (_, variable) in bucket {
        let part = average.narrow(0, start, variable.elem_count())?;
        gradients.insert(variable, part.reshape(variable.shape())?);
        start += variable.elem_count();
    }
    Ok(())
}
