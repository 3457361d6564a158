//! Lending a tensor's storage to NCCL, and making one from a result.

use std::sync::Mutex;

use candle_core::{CpuStorage, CudaStorage, Device, Error, Result, Shape, Storage, StorageRef};
use candle_core::{Tensor, WithDType, bail};
use nccl::cudarc::driver::{CudaSlice, CudaView};
use nccl::{Comm, Element};

/// candle's device for `comm`'s GPU, on a stream that any thread may use.
///
/// Without the feature `cuda` it is the CPU.
///
/// # Errors
/// If candle cannot open the GPU.
pub fn device(comm: &Comm) -> Result<Device> {
    match cfg!(feature = "cuda") {
        true => Device::new_cuda_with_stream(comm.stream().context().ordinal()),
        false => Ok(Device::Cpu),
    }
}

#[cfg(feature = "cuda")]
use candle_core::cuda::CudaDType as OnGpu;
#[cfg(not(feature = "cuda"))]
use std::any::Any as OnGpu;

/// An element type of both candle's and NCCL's.
pub(crate) trait Number: Element + WithDType + OnGpu {}

impl<T: Element + WithDType + OnGpu> Number for T {}

/// Evaluates `$body` with `$T` as the type of `$dtype`.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::storage::with_number!($dtype, $T, $body, U8 u8, U32 u32, I16 i16, I32 i32, I64 i64,
            BF16 half::bf16, F16 half::f16, F32 f32, F64 f64, F8E4M3 float8::F8E4M3)
    };
    ($dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $(candle_core::DType::$variant => {
                type $T = $type;
                $body
            })*
            other => candle_core::bail!("NCCL cannot take {other:?}. Convert it with `to_dtype`"),
        }
    };
}
pub(crate) use with_number;

/// Unlike `Error::wrap`, this keeps the error's type.
pub(crate) fn failed(error: impl Into<nccl::Error>) -> Error {
    Error::Cuda(Box::new(error.into()))
}

/// Memory that a call is about to overwrite.
#[allow(unsafe_code)]
pub(crate) fn output<T: Number>(comm: &Comm, len: usize) -> nccl::Result<CudaSlice<T>> {
    // SAFETY: any bits are a valid `Element`.
    Ok(unsafe { comm.stream().alloc(len) }?)
}

/// The handle whose calls are in order with this tensor's other uses.
pub(crate) fn handle(x: &Tensor, comm: &Comm) -> Comm {
    match x.device() {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => comm.on(&device.cuda_stream()),
        _ => comm.clone(),
    }
}

/// The elements of a contiguous tensor, on the GPU.
pub(crate) struct Lent<'a, T> {
    /// Of the storage, of which a tensor may be a part.
    range: std::ops::Range<usize>,
    storage: StorageRef<'a>,
    uploaded: Option<CudaSlice<T>>,
}

impl<'a, T: Number> Lent<'a, T> {
    pub(crate) fn new(x: &'a Tensor, comm: &Comm) -> Result<Self> {
        let (storage, layout) = x.storage_and_layout();
        let offsets = layout.contiguous_offsets();
        let (start, end) = offsets.ok_or(Error::RequiresContiguous { op: "nccl" })?;
        let mut uploaded = None;
        if let Storage::Cpu(values) = &*storage {
            // A copy behind stuck work would block with no deadline.
            comm.synchronize().map_err(failed)?;
            let values = &values.as_slice::<T>()?[start..end];
            uploaded = Some(comm.stream().clone_htod(values).map_err(failed)?);
        }
        Ok(Self {
            range: start..end,
            storage,
            uploaded,
        })
    }

    pub(crate) fn view(&self) -> Result<CudaView<'_, T>> {
        match (&self.uploaded, &*self.storage) {
            (Some(uploaded), _) => Ok(uploaded.slice(..self.range.len())),
            #[cfg(feature = "cuda")]
            (_, Storage::Cuda(all)) => Ok(all.as_cuda_slice::<T>()?.slice(self.range.clone())),
            _ => bail!("NCCL takes tensors on a CUDA device or the CPU. Move it with `to_device`"),
        }
    }
}

/// A call's result, which an op of candle's hands over as if it had just computed it.
///
/// The call is made before the op, because the caller's source line does not pass through candle.
pub(crate) struct Outcome {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
}

impl Outcome {
    /// On the same device as `x`. For the CPU this waits for the call.
    pub(crate) fn beside<T: Number>(
        x: &Tensor,
        comm: &Comm,
        result: CudaSlice<T>,
        shape: Shape,
    ) -> Result<Self> {
        let storage = match x.device() {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                Storage::Cuda(CudaStorage::wrap_cuda_slice(result, device.clone()))
            }
            _ => {
                comm.synchronize().map_err(failed)?;
                let values = comm.stream().clone_dtoh(&result).map_err(failed)?;
                Storage::Cpu(T::to_cpu_storage_owned(values))
            }
        };
        Ok(Self {
            storage: Mutex::new(Some(storage)),
            shape,
        })
    }

    pub(crate) fn on_cpu(&self) -> Result<(CpuStorage, Shape)> {
        match self.take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.shape.clone())),
            _ => bail!("the call left no result on the CPU"),
        }
    }

    pub(crate) fn on_gpu(&self) -> Result<(CudaStorage, Shape)> {
        match self.take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.shape.clone())),
            _ => bail!("the call left no result on the GPU"),
        }
    }

    fn take(&self) -> Option<Storage> {
        self.storage.lock().ok()?.take()
    }
}
