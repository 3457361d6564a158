//! The one error type.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::DriverError;
use nccl_sys::{LoadError, Version};

use super::differences::Differences;
use super::element::DataType;
use super::launch_error::LaunchError;

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What was called, and on which rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The operation, such as `all_reduce`.
    pub operation: &'static str,
    /// The calling rank, where the call has one.
    pub rank: Option<usize>,
    /// The error ended the communicator.
    is_fatal: bool,
}

impl Origin {
    pub(crate) const fn new(operation: &'static str) -> Self {
        Self {
            operation,
            rank: None,
            is_fatal: false,
        }
    }

    pub(crate) const fn on(operation: &'static str, rank: usize) -> Self {
        Self {
            rank: Some(rank),
            ..Self::new(operation)
        }
    }

    #[cold]
    pub(crate) fn invalid(self, problem: impl Into<String>) -> Error {
        Error::InvalidInput {
            origin: self,
            problem: problem.into(),
        }
    }

    #[cold]
    pub(crate) fn cuda(self, error: DriverError) -> Error {
        let explanation = error
            .error_string()
            .unwrap_or(c"no explanation")
            .to_string_lossy();
        Error::Cuda {
            origin: self,
            code: error.0 as u32,
            explanation: explanation.into_owned(),
        }
    }

    /// Checks that the value of `argument` names one of `size` ranks.
    #[inline]
    pub(crate) fn rank_below(
        self,
        argument: &'static str,
        actual: usize,
        size: usize,
    ) -> Result<()> {
        if actual < size {
            return Ok(());
        }
        Err(Error::RankOutOfRange {
            origin: self,
            argument,
            actual,
            size,
        })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.operation)?;
        self.rank
            .map_or(Ok(()), |rank| write!(f, " on rank {rank}"))
    }
}

/// Why a call failed.
///
/// Bad input launches nothing and leaves the communicator usable. If its peers did launch, this
/// rank must now make the corrected call or abort. Whether any other error killed the
/// communicator is told by [`communicator_survived`](Self::communicator_survived).
///
/// `Debug` prints the same text as `Display`, because that is what `main` and `unwrap` show.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "each variant's message shows what its fields mean"
)]
pub enum Error {
    /// No usable NCCL library was found.
    #[error(transparent)]
    Load(#[from] LoadError),

    /// The launcher's variables make no sense, or the ranks could not meet.
    #[error(transparent)]
    Launch(#[from] LaunchError),

    /// NVIDIA's driver library could not be loaded.
    #[error(
        "NVIDIA's driver could not be loaded ({reason}). Install it, or start the container with \
         GPU access (`docker run --gpus all`)"
    )]
    #[non_exhaustive]
    NoDriver { reason: String },

    /// The driver sees no GPU.
    #[error("the driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES")]
    NoGpu,

    /// The CUDA driver reported an error. `code` is its `CUresult`.
    #[error("{origin}: CUDA error {code}: {explanation}")]
    #[non_exhaustive]
    Cuda {
        origin: Origin,
        code: u32,
        explanation: String,
    },

    /// NCCL reported an error. `code` is its `ncclResult_t`.
    #[error("{origin}: {function} failed with code {code}: {explanation}")]
    #[non_exhaustive]
    Nccl {
        origin: Origin,
        function: &'static str,
        code: u32,
        explanation: String,
    },

    /// The operating system refused a thread or a file.
    #[error("{action} failed: {cause}")]
    #[non_exhaustive]
    System {
        action: String,
        cause: Arc<std::io::Error>,
    },

    /// The loaded NCCL is too old for a call, a type or an option.
    #[error(
        "{feature} needs NCCL {needs}, but {loaded} is loaded. Set NCCL_RS_LIBRARY to a newer \
         libnccl.so.2"
    )]
    #[non_exhaustive]
    Unsupported {
        feature: &'static str,
        needs: Version,
        loaded: Version,
    },

    /// A buffer or a list has the wrong length.
    #[error("{origin}: `{buffer}` holds {actual} elements but needs {expected}")]
    #[non_exhaustive]
    Length {
        origin: Origin,
        buffer: &'static str,
        expected: usize,
        actual: usize,
    },

    /// A buffer cannot be cut into one equal part for each rank.
    #[error(
        "{origin}: `{buffer}` holds {actual} elements but needs a multiple of {size}, the number of ranks"
    )]
    #[non_exhaustive]
    Indivisible {
        origin: Origin,
        buffer: &'static str,
        actual: usize,
        size: usize,
    },

    /// A size in bytes would not fit an `isize`.
    #[error("{origin}: {actual} bytes overflow the limit of {}", isize::MAX)]
    #[non_exhaustive]
    Overflow { origin: Origin, actual: u128 },

    /// A rank, root or peer is not in the communicator.
    #[error("{origin}: `{argument}` is {actual} but must be below {size}, the number of ranks")]
    #[non_exhaustive]
    RankOutOfRange {
        origin: Origin,
        argument: &'static str,
        actual: usize,
        size: usize,
    },

    /// The root passed `None` for the buffer that only the root needs.
    #[error("{origin}: `{buffer}` is `None` but this rank is the root, which must pass `Some`")]
    #[non_exhaustive]
    MissingRootBuffer {
        origin: Origin,
        buffer: &'static str,
    },

    /// A buffer or stream belongs to another GPU than the communicator's.
    #[error("{origin}: `{argument}` is on GPU {actual} but the communicator is on GPU {expected}")]
    #[non_exhaustive]
    WrongDevice {
        origin: Origin,
        argument: &'static str,
        expected: usize,
        actual: usize,
    },

    /// The run-time data types of one call differ.
    #[error("{origin}: `{argument}` is of type {actual} but the call is of type {expected}")]
    #[non_exhaustive]
    TypeMismatch {
        origin: Origin,
        argument: &'static str,
        expected: DataType,
        actual: DataType,
    },

    /// The stream is being captured into a CUDA graph.
    #[error("{origin}: {}", why_not_captured(*involves_host))]
    #[non_exhaustive]
    Capturing {
        origin: Origin,
        /// The call involves the host, so no graph can hold it.
        involves_host: bool,
    },

    /// Any other bad argument or environment variable.
    #[error("{origin}: {problem}")]
    #[non_exhaustive]
    InvalidInput { origin: Origin, problem: String },

    /// The ranks made different calls. A wait finds that, or the later rank's call does, and the
    /// communicator is aborted. Checking mode finds collectives first, and only refuses them.
    #[error("{origin}: the ranks made different calls\n{calls}")]
    #[non_exhaustive]
    Mismatch { origin: Origin, calls: String },

    /// The deadline passed.
    #[error("{origin}: {diagnosis}")]
    #[non_exhaustive]
    Timeout { origin: Origin, diagnosis: String },

    /// A rank aborted the communicator, or is no longer there for a call that needs it.
    #[error("rank {by} aborted the communicator: {reason}")]
    #[non_exhaustive]
    Aborted { by: usize, reason: String },

    /// A call failed on another communicator, and this one's calls may have used its garbage, or
    /// were stuck behind it. `world_rank` is where that first failure happened.
    #[error(
        "{origin}: its work follows a call on communicator {communicator}, which failed on world \
         rank {world_rank}: {reason}"
    )]
    #[non_exhaustive]
    Spoiled {
        origin: Origin,
        communicator: String,
        world_rank: usize,
        reason: String,
    },

    /// The communicator failed earlier.
    #[error("{origin}: the communicator is dead: {cause}")]
    #[non_exhaustive]
    Dead { origin: Origin, cause: Arc<Error> },

    /// The communicator's work was cancelled, and it takes no more.
    #[error("{origin}: rank {by} revoked the communicator. Shrink it, split it or drop it")]
    #[non_exhaustive]
    Revoked { origin: Origin, by: usize },

    /// The communicator's memory is released.
    #[error("{origin}: the communicator is suspended. Call `resume` on every rank first")]
    #[non_exhaustive]
    Suspended { origin: Origin },
}

impl Error {
    /// Whether the communicator outlived this error, so that a corrected call can follow.
    ///
    /// It is false if the communicator was aborted or revoked, by this error or before it, and if
    /// the machine or the launch kept one from being made. [`Comm::status`](crate::Comm::status)
    /// tells how it is now.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(2).unwrap(); spawn_threads(|comm| {
    /// let mut x = comm.stream().alloc_zeros::<f32>(8)?;
    /// let error = comm.broadcast(&mut x, 99).unwrap_err(); // there is no such rank
    /// assert!(error.communicator_survived());
    /// comm.broadcast(&mut x, 0)?;
    /// # comm.synchronize() }).unwrap();
    /// ```
    pub fn communicator_survived(&self) -> bool {
        match self {
            Self::Load(_) | Self::Launch(_) | Self::NoDriver { .. } | Self::NoGpu => false,
            Self::Timeout { .. } | Self::Aborted { .. } | Self::Spoiled { .. } => false,
            Self::Dead { .. } | Self::Revoked { .. } => false,
            Self::Cuda { origin, .. }
            | Self::Nccl { origin, .. }
            | Self::InvalidInput { origin, .. }
            | Self::Mismatch { origin, .. } => !origin.is_fatal,
            _ => true,
        }
    }

    /// Notes that this error ends a communicator, for the kinds that only sometimes do.
    #[cold]
    pub(crate) fn fatal(mut self) -> Self {
        if let Self::Cuda { origin, .. }
        | Self::Nccl { origin, .. }
        | Self::InvalidInput { origin, .. }
        | Self::Mismatch { origin, .. } = &mut self
        {
            origin.is_fatal = true;
        }
        self
    }

    /// Quotes the warning once in a failure that it may explain.
    #[cold]
    pub(crate) fn quoting(self, differences: &Differences) -> Self {
        match &differences.0 {
            Some(warning) => self.with_line(warning, ""),
            None => self,
        }
    }

    /// Adds a line to a failure, unless it has one with that `start`.
    #[cold]
    pub(crate) fn with_line(mut self, start: &str, rest: &str) -> Self {
        if let Self::Cuda {
            explanation: text, ..
        }
        | Self::Nccl {
            explanation: text, ..
        }
        | Self::Timeout {
            diagnosis: text, ..
        }
        | Self::Mismatch { calls: text, .. }
        | Self::Spoiled { reason: text, .. }
        | Self::Aborted { reason: text, .. } = &mut self
            && !text.contains(start)
        {
            *text += &format!("\n  {start}{rest}");
        }
        self
    }

    pub(crate) fn system(action: impl Into<String>, cause: std::io::Error) -> Self {
        Self::System {
            action: action.into(),
            cause: Arc::new(cause),
        }
    }
}

fn why_not_captured(involves_host: bool) -> &'static str {
    match involves_host {
        true => {
            "the stream is capturing a CUDA graph, which cannot hold a call that involves the host. Make \
             the call before or after that, or keep its values in a buffer on the GPU"
        }
        false => {
            "the stream is capturing a CUDA graph, which could outlive the buffers. Make the call \
             outside the capture, or record it with `Graph::record` or through `Comm::allow_capture`"
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Origin::new("a driver call").cuda(error)
    }
}
