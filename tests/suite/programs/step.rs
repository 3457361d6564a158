//! One operation of a program.

use nccl::{DataType, ReduceOp};
use proptest::prelude::*;
use proptest::sample::select;

use crate::cases::loaded_is_at_least;

macro_rules! forms {
    ($($form:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Form { $($form),* }

        pub const FORMS: &[Form] = &[$(Form::$form),*];
    };
}

forms! {
    AllReduce AllReduceInPlace Broadcast BroadcastInPlace Reduce ReduceInPlace
    AllGather AllGatherInPlace ReduceScatter ReduceScatterInPlace
    Gather GatherInPlace Scatter ScatterInPlace AllToAll AllToAllInPlace
    AllToAllUneven AllGatherUneven ReduceScatterUneven Message Ring Barrier
}

impl Form {
    pub fn reduces(self) -> bool {
        use Form::*;
        matches!(self, AllReduce | AllReduceInPlace | Reduce | ReduceInPlace)
            || matches!(
                self,
                ReduceScatter | ReduceScatterInPlace | ReduceScatterUneven
            )
    }

    /// Whether ranks may differ in the memory of the input, and of the output. They may in a
    /// message, and in a buffer that only the root has.
    pub fn may_differ(self) -> [bool; 2] {
        match self {
            Self::Message | Self::Ring => [true, true],
            Self::Broadcast | Self::Scatter => [true, false],
            Self::Reduce | Self::Gather => [false, true],
            _ => [false, false],
        }
    }

    /// Whether its longest buffer has a part for each rank.
    fn has_parts(self) -> bool {
        use Form::*;
        !matches!(self, AllReduce | AllReduceInPlace | Reduce | ReduceInPlace)
            && !matches!(self, Broadcast | BroadcastInPlace | Message | Ring)
    }
}

pub const TYPES: &[DataType] = {
    use DataType::*;
    &[
        I8, U8, I32, U32, I64, U64, F16, Bf16, F32, F64, F8E4M3, F8E5M2,
    ]
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    Plain(ReduceOp),
    PreMulSum,
}

pub const OPERATORS: &[Operator] = {
    use {Operator::*, ReduceOp::*};
    &[
        Plain(Sum),
        Plain(Prod),
        Plain(Min),
        Plain(Max),
        Plain(Avg),
        PreMulSum,
    ]
};

/// A `CudaSlice`, memory from `Comm::alloc`, or a framework's own from `ncclMemAlloc`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BufferKind {
    Slice,
    Plain,
    Registered,
    Window,
    /// Never registered, though a capture makes NCCL do that.
    Foreign,
    ForeignRegistered,
    ForeignWindow,
}

pub const KINDS: [BufferKind; 7] = {
    use BufferKind::*;
    [
        Slice,
        Plain,
        Registered,
        Window,
        Foreign,
        ForeignRegistered,
        ForeignWindow,
    ]
};

/// One operation, on buffers of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub form: Form,
    pub data_type: DataType,
    pub operator: Operator,
    /// The length of one rank's part.
    pub count: usize,
    /// Also the sender of a `Message`.
    pub root: usize,
    /// How many ranks further on a message arrives.
    pub shift: usize,
    /// Of the input and the output. An in-place form has only the second.
    pub kinds: [BufferKind; 2],
    /// The same on odd ranks, where the form lets them differ.
    pub odd_kinds: [BufferKind; 2],
    /// How many elements the input and the output lie past an aligned address.
    pub offsets: [usize; 2],
    pub on_side_stream: bool,
    /// Decides the values, and the lengths of uneven parts.
    pub salt: u32,
}

impl Step {
    /// Whether the loaded NCCL can run it.
    pub fn is_supported(&self, ranks: usize) -> bool {
        let is_fp8 = matches!(self.data_type, DataType::F8E4M3 | DataType::F8E5M2);
        let scales_alone = ranks == 1 && matches!(self.operator, Operator::PreMulSum);
        !(is_fp8 && self.form.reduces()) || loaded_is_at_least(24, 3) && !scales_alone
    }

    /// On bytes, if the loaded NCCL cannot reduce its fp8.
    pub fn supported(mut self, ranks: usize) -> Self {
        if !self.is_supported(ranks) {
            self.data_type = DataType::U8;
        }
        self
    }

    pub fn kind(&self, rank: usize, argument: usize) -> BufferKind {
        match rank % 2 == 1 && self.form.may_differ()[argument] {
            true => self.odd_kinds[argument],
            false => self.kinds[argument],
        }
    }

    /// An all-reduce that our own kernels take, of no more bytes.
    pub fn into_sum_of_floats(self) -> Self {
        let choice = self.salt as usize / 2;
        let data_type = [DataType::F32, DataType::F16, DataType::Bf16][choice % 3];
        Self {
            form: [Form::AllReduce, Form::AllReduceInPlace][choice % 2],
            operator: Operator::Plain(ReduceOp::Sum),
            count: self.count * self.data_type.size() / data_type.size(),
            data_type,
            ..self
        }
    }

    pub fn on_slices(self) -> Self {
        let kinds = [BufferKind::Slice; 2];
        Self {
            kinds,
            odd_kinds: kinds,
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Size {
    /// Of one part.
    Elements(usize),
    /// Of one part, rounded up to whole elements.
    Bytes(usize),
}

/// Above this, NCCL reaches a message's registered memory directly.
pub const SMALL_MESSAGE_BYTES: usize = 16 << 10;

fn any_size() -> impl Strategy<Value = Size> {
    let large = (18..24_u32).prop_flat_map(|power| 1_usize << power..2 << power);
    prop_oneof![
        3 => Just(Size::Elements(0)),
        3 => Just(Size::Elements(1)),
        12 => (1..40_usize).prop_map(|half| Size::Elements(2 * half + 1)),
        8 => (2..1024_usize).prop_map(Size::Elements),
        3 => (SMALL_MESSAGE_BYTES - 8..=SMALL_MESSAGE_BYTES + 8).prop_map(Size::Bytes),
        16 => (SMALL_MESSAGE_BYTES..256 << 10).prop_map(Size::Bytes),
        3 => large.prop_map(Size::Bytes),
        1 => (15..=24_u32).prop_map(|power| Size::Bytes(1 << power)),
    ]
}

fn any_kinds() -> impl Strategy<Value = [BufferKind; 2]> {
    use BufferKind::*;
    let kind = || {
        prop_oneof![
            2 => select(&[Slice, Slice, Plain][..]),
            2 => select(&[Registered, Registered, ForeignRegistered][..]),
            3 => select(&[Window, Window, ForeignWindow][..]),
            2 => Just(Foreign),
        ]
    };
    [kind(), kind()]
}

/// No buffer of the step is longer than `most_bytes`.
pub fn any_step(ranks: usize, most_bytes: usize) -> impl Strategy<Value = Step> {
    let offset = || prop_oneof![Just(0), 1..=16_usize];
    let what = (select(FORMS), select(TYPES), select(OPERATORS), any_size());
    let memory = (any_kinds(), any_kinds(), [offset(), offset()]);
    let rest = (0..ranks, 0..ranks, any::<bool>(), any::<u32>());
    (what, memory, rest).prop_map(move |(what, memory, rest)| {
        let (form, data_type, operator, size) = what;
        let (kinds, odd_kinds, offsets) = memory;
        let (root, shift, on_side_stream, salt) = rest;
        let count = match size {
            Size::Elements(count) => count,
            Size::Bytes(bytes) => bytes.div_ceil(data_type.size()),
        };
        let parts = if form.has_parts() { ranks } else { 1 };
        Step {
            form,
            data_type,
            operator,
            count: count.min(most_bytes / parts / data_type.size()),
            root,
            shift,
            kinds,
            odd_kinds,
            offsets,
            on_side_stream,
            salt,
        }
    })
}
