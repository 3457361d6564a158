//! Which code runs an all-reduce, or one of its halves: a reduce-scatter and an all-gather.

use std::fmt;

use super::element::DataType;
use super::reduction::ReduceOp;

/// What a thread of our kernels moves at a time.
pub(crate) const VECTOR_BYTES: usize = 16;

/// The most threads in one of their blocks, and so many take each row of a norm.
pub(crate) const THREADS: usize = 512;

/// The code that runs an all-reduce, a reduce-scatter or an all-gather.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AllReducePath {
    /// NCCL's own operation.
    Nccl,
    /// This crate's kernel, in which each rank sends each peer the part of its input that the peer needs.
    OneShot,
    /// This crate's kernel, in which each rank adds up a share and sends the sums to all.
    TwoShot,
    /// NCCL moves the data, and this crate adds it in rank order.
    Ordered,
    /// This crate's kernel for large buffers, which passes them through the inboxes piece by piece.
    Pipelined,
    /// This crate's kernel for windows, which reads and writes the other ranks' buffers themselves.
    Direct,
}

impl AllReducePath {
    #[inline]
    pub(crate) fn is_peer_kernel(self) -> bool {
        !matches!(self, Self::Nccl | Self::Ordered)
    }
}

impl fmt::Display for AllReducePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nccl => "NCCL",
            Self::OneShot => "one-shot",
            Self::TwoShot => "two-shot",
            Self::Ordered => "ordered",
            Self::Pipelined => "pipelined",
            Self::Direct => "direct",
        })
    }
}

/// The sizes at which an all-gather or a reduce-scatter takes each path. They count all ranks' parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartPaths {
    /// Calls of up to so many bytes take [`AllReducePath::OneShot`].
    pub one_shot_bytes: usize,
    /// As [`AllReducePaths::large_bytes`].
    pub large_bytes: usize,
}

/// Which of a communicator's all-reduces, reduce-scatters and all-gathers take which path. It is the
/// same on all ranks, and prints as sentences.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllReducePaths {
    /// Sums of up to so many bytes take [`AllReducePath::OneShot`].
    pub one_shot_bytes: usize,
    /// Larger ones of up to so many take [`AllReducePath::TwoShot`].
    pub two_shot_bytes: usize,
    /// Larger ones of up to so many take [`large_path`](Self::large_path). `usize::MAX` is no limit.
    pub large_bytes: usize,
    /// [`AllReducePath::Pipelined`], or [`Direct`](AllReducePath::Direct) in windows.
    pub large_path: AllReducePath,
    /// The same for reduce-scatters, with `Avg` too.
    pub reduce_scatter: PartPaths,
    /// The same for all-gathers, of any type.
    pub all_gather: PartPaths,
    /// Whether the remaining sums take [`AllReducePath::Ordered`].
    pub is_reproducible: bool,
    /// Why none of these calls takes a kernel that reaches the other ranks' memory, if none does.
    pub why_not: Option<String>,
    /// The kernels have passed their test, so experts can use them even if no size here does.
    pub(crate) have_passed: bool,
    pub(crate) in_windows: Option<Box<Self>>,
}

impl AllReducePaths {
    /// No size takes a peer kernel yet.
    pub(crate) fn new(is_reproducible: bool, why_not: Option<String>) -> Self {
        Self {
            one_shot_bytes: 0,
            two_shot_bytes: 0,
            large_bytes: 0,
            large_path: AllReducePath::Pipelined,
            reduce_scatter: PartPaths::default(),
            all_gather: PartPaths::default(),
            is_reproducible,
            why_not,
            have_passed: false,
            in_windows: None,
        }
    }

    /// The paths of calls on [windows](crate::MemoryKind::Window). What counts is a reduce-scatter's
    /// input, an all-gather's output, and both of an all-reduce's buffers.
    pub fn in_windows(&self) -> &Self {
        self.in_windows.as_deref().unwrap_or(self)
    }

    /// The path of an all-reduce of `count` elements.
    #[inline]
    pub fn path(&self, data_type: DataType, count: usize, op: ReduceOp) -> AllReducePath {
        match self.covers(data_type, op) {
            true => choose(
                self.all_reduce_limits(),
                data_type,
                count,
                self.of_other_sums(),
            ),
            false => AllReducePath::Nccl,
        }
    }

    /// The path of a reduce-scatter whose input has `count` elements.
    pub fn reduce_scatter_path(
        &self,
        data_type: DataType,
        count: usize,
        op: ReduceOp,
    ) -> AllReducePath {
        match data_type.kernel_index().is_some() && matches!(op, ReduceOp::Sum | ReduceOp::Avg) {
            true => choose(
                self.part_limits(self.reduce_scatter),
                data_type,
                count,
                self.of_other_sums(),
            ),
            false => AllReducePath::Nccl,
        }
    }

    /// The path of an all-gather whose output has `count` elements.
    pub fn all_gather_path(&self, data_type: DataType, count: usize) -> AllReducePath {
        choose(
            self.part_limits(self.all_gather),
            data_type,
            count,
            AllReducePath::Nccl,
        )
    }

    #[inline]
    fn all_reduce_limits(&self) -> Limits {
        [
            (AllReducePath::OneShot, self.one_shot_bytes),
            (AllReducePath::TwoShot, self.two_shot_bytes),
            (self.large_path, self.large_bytes),
        ]
    }

    fn part_limits(&self, paths: PartPaths) -> Limits {
        [
            (AllReducePath::OneShot, paths.one_shot_bytes),
            (AllReducePath::TwoShot, 0),
            (self.large_path, paths.large_bytes),
        ]
    }

    #[inline]
    fn of_other_sums(&self) -> AllReducePath {
        match self.is_reproducible {
            true => AllReducePath::Ordered,
            false => AllReducePath::Nccl,
        }
    }

    /// Whether any sum takes [`AllReducePath::Ordered`].
    pub(crate) fn has_ordered(&self) -> bool {
        let largest = [Self::path, Self::reduce_scatter_path]
            .map(|path| path(self, DataType::F32, usize::MAX, ReduceOp::Sum));
        largest.contains(&AllReducePath::Ordered)
    }

    /// The path of an [`all_reduce_add_rms_norm`](crate::Comm::all_reduce_add_rms_norm) of `rows`
    /// of `row_len` elements. A row takes a whole block of threads, so it counts as at least 8 KiB.
    pub fn path_with_norm(
        &self,
        data_type: DataType,
        rows: usize,
        row_len: usize,
    ) -> AllReducePath {
        let per_vector = VECTOR_BYTES / data_type.size();
        let row = (row_len.div_ceil(per_vector).max(THREADS)).saturating_mul(per_vector);
        self.path(data_type, row.saturating_mul(rows), ReduceOp::Sum)
    }

    /// Whether our kernels do such an all-reduce at any size.
    #[inline]
    pub(crate) fn covers(&self, data_type: DataType, op: ReduceOp) -> bool {
        data_type.kernel_index().is_some()
            && (op == ReduceOp::Sum || op == ReduceOp::Avg && self.is_reproducible)
    }
}

/// Each path in turn, with the most bytes that take it.
type Limits = [(AllReducePath, usize); 3];

#[inline]
fn choose(limits: Limits, data_type: DataType, count: usize, rest: AllReducePath) -> AllReducePath {
    match count.saturating_mul(data_type.size()) {
        0 => AllReducePath::Nccl,
        bytes => (limits.iter().find(|(_, most)| bytes <= *most)).map_or(rest, |(path, _)| *path),
    }
}

fn describe(limits: Limits, mut rest: AllReducePath) -> String {
    let (mut text, mut covered) = (String::new(), 0);
    for (path, most) in limits {
        if most == usize::MAX {
            rest = path;
        } else if most > covered {
            text += &format!("{path} to {} KiB, ", most >> 10);
            covered = most;
        }
    }
    let sizes = if covered == 0 {
        "at every size"
    } else {
        "above that"
    };
    format!("{text}{rest} {sizes}")
}

impl fmt::Display for AllReducePaths {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.is_reproducible {
            "sums and averages"
        } else {
            "sums"
        };
        let rest = self.of_other_sums();
        write!(
            f,
            "{what} of f32, f16 and bf16: {}",
            describe(self.all_reduce_limits(), rest)
        )?;
        if let Some(reason) = &self.why_not {
            return write!(f, ", because {reason}");
        }
        let scatters = describe(self.part_limits(self.reduce_scatter), rest);
        let gathers = describe(self.part_limits(self.all_gather), AllReducePath::Nccl);
        write!(
            f,
            "; their reduce-scatters: {scatters}; all-gathers: {gathers}"
        )?;
        (self.in_windows.iter()).try_for_each(|paths| write!(f, ". In windows, {paths}"))
    }
}
