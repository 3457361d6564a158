//! Reading tensors, or one rank's shard of them, from safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use nccl::Comm;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::folder::Files;

/// One of several equal parts along a dimension.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    /// The dimension that is cut.
    pub dim: usize,
    /// Which part, from 0.
    pub index: usize,
    /// How many parts there are.
    pub count: usize,
}

impl Shard {
    /// This rank's part along `dim`.
    pub fn of(comm: &Comm, dim: usize) -> Self {
        Self {
            dim,
            index: comm.rank(),
            count: comm.size(),
        }
    }
}

/// Safetensors files, from which only the bytes that are asked for are read.
///
/// Only plain floats are converted: f16, bf16, f32 and f64. Integers and FP8 come as they are stored,
/// because they may be packed or need a scale.
#[derive(Debug)]
pub struct Checkpoint {
    tensors: Arc<BTreeMap<String, Stored>>,
    index: Arc<BTreeMap<String, PathBuf>>,
    /// What plain floats are converted to.
    dtype: Option<DType>,
    device: Device,
}

#[derive(Debug)]
struct Stored {
    file: Arc<(File, PathBuf)>,
    /// Of its first byte in the file.
    offset: u64,
    info: TensorInfo,
}

impl Checkpoint {
    /// Opens a safetensors file or a folder. Tensors will be on `device`, and plain floats of `dtype`.
    ///
    /// Of a folder it takes the files that `model.safetensors.index.json` names, or else all.
    ///
    /// # Errors
    /// If there is no such file, or one is damaged or repeats a name.
    pub fn open(path: impl AsRef<Path>, dtype: DType, device: &Device) -> Result<Self> {
        let path = path.as_ref();
        let Files { paths, index } = Files::of(path)?;
        let mut tensors = BTreeMap::new();
        for file in &paths {
            for (name, stored) in list(file).map_err(|error| error.with_path(file))? {
                if index.get(&name).is_some_and(|listed| listed != file) {
                    continue;
                }
                if let Some(other) = tensors.insert(name.clone(), stored) {
                    bail!(
                        "{name} is in both {:?} and {file:?}. Keep one model in a folder",
                        other.file.1
                    )
                }
            }
        }
        if tensors.is_empty() {
            bail!("{path:?} holds no tensors. Name a .safetensors file, or a folder of them")
        }
        Ok(Self {
            tensors: Arc::new(tensors),
            index: Arc::new(index),
            dtype: Some(dtype),
            device: device.clone(),
        })
    }

    /// The same files, with nothing converted. Read scales from it, so that they are not rounded.
    #[must_use = "this changes nothing: read from the checkpoint that it returns"]
    pub fn as_stored(&self) -> Self {
        Self {
            tensors: self.tensors.clone(),
            index: self.index.clone(),
            dtype: None,
            device: self.device.clone(),
        }
    }

    /// Whether a tensor has this name.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name) || self.index.contains_key(name)
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> BTreeSet<&str> {
        let names = self.tensors.keys().chain(self.index.keys());
        names.map(String::as_str).collect()
    }

    /// The names that start with `prefix`.
    pub(crate) fn names_under(&self, prefix: &str) -> BTreeSet<&str> {
        let from = || prefix.to_owned()..;
        let is_under = |name: &&String| name.starts_with(prefix);
        let stored = self.tensors.range(from()).map(|(name, _)| name);
        let listed = self.index.range(from()).map(|(name, _)| name);
        let names = stored
            .take_while(is_under)
            .chain(listed.take_while(is_under));
        names.map(String::as_str).collect()
    }

    /// A tensor's shape, and the type that it is stored in.
    ///
    /// # Errors
    /// If none has this name.
    pub fn info(&self, name: &str) -> Result<&TensorInfo> {
        Ok(&self.find(name)?.info)
    }

    /// A tensor's bytes as they are in the file, also for types that candle lacks, such as i8.
    ///
    /// # Errors
    /// If none has this name, or it cannot be read.
    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let stored = self.find(name)?;
        let (start, end) = stored.info.data_offsets;
        stored.read(1, 0, 0..end - start)
    }

    /// A whole tensor.
    ///
    /// # Errors
    /// As [`bytes`](Self::bytes), or if candle lacks its type.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        self.tensor(name, &self.bytes(name)?, &self.info(name)?.shape)
    }

    /// A shard of a tensor.
    ///
    /// # Errors
    /// As [`get`](Self::get), or if the tensor has no such shard.
    pub fn shard(&self, name: &str, Shard { dim, index, count }: Shard) -> Result<Tensor> {
        let dims = &self.info(name)?.shape;
        if index >= count || dims.get(dim).is_none_or(|len| len % count != 0) {
            bail!(
                "{name} is {dims:?}, which has no part {index} of {count} equal ones along dimension \
                 {dim}. Use a number of ranks that divides it"
            )
        }
        let len = dims[dim] / count;
        self.part(name, dim, index * len..(index + 1) * len)
    }

    /// `range` must lie within a dimension that the tensor has.
    pub(crate) fn part(&self, name: &str, dim: usize, range: Range<usize>) -> Result<Tensor> {
        let stored = self.find(name)?;
        let mut dims = stored.info.shape.clone();
        let step = dims[dim + 1..].iter().product::<usize>() * stored.info.dtype.bitsize();
        let bits = [dims[dim], range.start, range.end].map(|place| place * step);
        if bits.iter().any(|bits| bits % 8 != 0) {
            bail!("this part of {name} would split a byte. Cut it along another dimension")
        }
        let [stride, start, end] = bits.map(|bits| bits / 8);
        let bytes = stored.read(dims[..dim].iter().product(), stride, start..end)?;
        dims[dim] = range.len();
        self.tensor(name, &bytes, &dims)
    }

    fn find(&self, name: &str) -> Result<&Stored> {
        match (self.tensors.get(name), self.index.get(name)) {
            (Some(stored), _) => Ok(stored),
            (None, Some(file)) => bail!(
                "the index puts {name} in {file:?}, which is missing or lacks it. Download it again"
            ),
            (None, None) => Err(Error::CannotFindTensor { path: name.into() }),
        }
    }

    fn tensor(&self, name: &str, bytes: &[u8], dims: &[usize]) -> Result<Tensor> {
        let stored = self.info(name)?.dtype;
        let Ok(dtype) = stored.try_into() else {
            bail!("{name} is {stored}, which candle lacks. Read it with `Checkpoint::bytes`")
        };
        let tensor = Tensor::from_raw_buffer(bytes, dtype, dims, &self.device)?;
        match self.dtype {
            Some(dtype) if is_plain_float(stored) => tensor.to_dtype(dtype),
            _ => Ok(tensor),
        }
    }
}

pub(crate) fn is_plain_float(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64)
}

impl Stored {
    /// The same `range` of bytes from each of `rows`, which start `stride` bytes apart.
    fn read(&self, rows: usize, stride: usize, range: Range<usize>) -> Result<Vec<u8>> {
        let (file, path) = &*self.file;
        let mut bytes = vec![0; rows * range.len()];
        for (row, part) in bytes.chunks_mut(range.len().max(1)).enumerate() {
            let offset = self.offset + (row * stride + range.start) as u64;
            (file.read_exact_at(part, offset))
                .map_err(|error| Error::from(error).with_path(path))?;
        }
        Ok(bytes)
    }
}

/// A file starts with the length of a JSON header, which says where each tensor lies behind it.
fn list(path: &Path) -> Result<Vec<(String, Stored)>> {
    const MOST_HEADER_BYTES: u64 = 100_000_000;
    let damaged =
        || Error::Msg("it is cut short, or no safetensors file. Download it again".into());
    let (file, mut len) = (File::open(path)?, [0; 8]);
    file.read_exact_at(&mut len, 0).map_err(|_| damaged())?;
    let len = Some(u64::from_le_bytes(len)).filter(|&len| len <= MOST_HEADER_BYTES);
    let mut header = vec![0; len.ok_or_else(damaged)? as usize];
    file.read_exact_at(&mut header, 8).map_err(|_| damaged())?;
    let metadata: Metadata = serde_json::from_slice(&header).map_err(Error::wrap)?;
    let data = 8 + header.len() as u64;
    if file.metadata()?.len() - data < metadata.data_len() as u64 {
        return Err(damaged());
    }
    let file = Arc::new((file, path.to_owned()));
    let stored = |(name, info): (String, &TensorInfo)| {
        let (file, offset) = (file.clone(), data + info.data_offsets.0 as u64);
        (
            name,
            Stored {
                file,
                offset,
                info: info.clone(),
            },
        )
    };
    Ok(metadata.tensors().into_iter().map(stored).collect())
}
