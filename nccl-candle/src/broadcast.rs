//! Sending named tensors to ranks that know nothing of them.

use std::collections::{BTreeMap, HashMap};
use std::panic::Location;

use candle_core::{DType, Device, Error, Result, Tensor};
use nccl::Comm;

use crate::collective::labelled;
use crate::storage::{failed, with_number};
use crate::tensor::TensorExt;

/// Each name's type and shape.
type Listing = BTreeMap<String, (String, Vec<usize>)>;

/// Returns `root`'s `tensors` on every rank, with their names, shapes and types. Collective.
///
/// The other ranks' `tensors` are ignored, so they can pass an empty map. They get new tensors on
/// `device`. The root gets its own back, without a copy. It waits for the transfer, so `Ok` means that
/// the data is right.
///
/// # Errors
/// On all ranks and before any tensor is sent, if one has a type that candle cannot compute with,
/// such as F4. Also those of [`Comm::broadcast_bytes`].
#[track_caller]
pub fn broadcast_tensors(
    comm: &Comm,
    tensors: &HashMap<String, Tensor>,
    root: usize,
    device: &Device,
) -> Result<HashMap<String, Tensor>> {
    let (comm, is_root) = (comm.called_from(Location::caller()), comm.rank() == root);
    let entry = |(name, x): (&String, &Tensor)| {
        (name.clone(), (x.dtype().as_str().into(), x.dims().into()))
    };
    let own = Listing::from_iter(tensors.iter().filter(|_| is_root).map(entry));
    let own = serde_json::to_vec(&own).map_err(Error::wrap)?;
    let listing = (labelled(&comm, "tensors").broadcast_bytes(&own, root)).map_err(failed)?;
    let listing: Listing = serde_json::from_slice(&listing).map_err(Error::wrap)?;
    let parse = |(name, (dtype, dims)): (String, (String, _))| match movable(&dtype) {
        Ok(dtype) => Ok((name, dtype, dims)),
        Err(_) => Err(Error::Msg(format!(
            "broadcast_tensors: {name} is {dtype}, which cannot be sent. Send its bytes as u8"
        ))),
    };
    let listing = listing.into_iter().map(parse).collect::<Result<Vec<_>>>()?;

    let mut all = HashMap::new();
    for (name, dtype, dims) in listing {
        let own = match is_root {
            true => tensors[&name].detach(),
            false => Tensor::zeros(dims, dtype, device)?,
        };
        // candle's kernels take no empty tensor.
        let received = (own.elem_count() > 0)
            .then(|| own.broadcast_from(&labelled(&comm, &name), root))
            .transpose()?;
        all.insert(name, received.filter(|_| !is_root).unwrap_or(own));
    }
    comm.synchronize().map_err(failed)?;
    Ok(all)
}

fn movable(name: &str) -> Result<DType> {
    let dtype: DType = name.parse().map_err(Error::wrap)?;
    with_number!(dtype, _T => Ok(dtype))
}
