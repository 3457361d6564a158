//! The checks that operations share. NCCL makes none of them.

use std::sync::Arc;

use arrayvec::ArrayVec;
use cudarc::driver::CudaContext;
use nccl_sys::{Library, Version};

use super::call::{Call, Enqueue, Plan};
use super::own_kernels::OwnKernels;
use super::signature::{Kind, Peers, Signature};
use crate::ffi::nccl::Caller;
use crate::types::buffer::{Memory, Operand};
use crate::types::element::DataType;
use crate::types::error::{Error, Origin, Result};
use crate::types::paths::AllReducePath;
use crate::types::reduction::{Operator, ReduceOp};
use crate::workarounds::{Fault, Workarounds};

/// What operations know of their communicator. None of it changes once calls can be made.
pub struct CommInfo {
    pub(crate) library: &'static Library,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// A byte on the device that barriers may overwrite.
    pub(crate) spare_byte: u64,
    pub(crate) workarounds: Workarounds,
    /// Whether any call may run in `kernels`, and whether sums of floats must.
    pub(crate) has_own_sums: bool,
    pub(crate) is_reproducible: bool,
    pub(crate) kernels: Arc<dyn OwnKernels>,
    pub(crate) context: Arc<CudaContext>,
}

impl CommInfo {
    #[inline]
    pub(crate) fn origin(&self, operation: &'static str) -> Origin {
        Origin::on(operation, self.rank)
    }

    #[inline]
    pub(crate) fn caller(&self, operation: &'static str) -> Caller {
        Caller {
            library: self.library,
            origin: self.origin(operation),
        }
    }

    #[inline]
    pub(crate) fn validator(&self, kind: Kind) -> Validator<'_> {
        Validator { comm: self, kind }
    }

    #[inline]
    pub(crate) fn same_device(
        &self,
        operation: &'static str,
        argument: &'static str,
        context: &CudaContext,
    ) -> Result<()> {
        if context.cu_ctx() == self.context.cu_ctx() {
            return Ok(());
        }
        let origin = self.origin(operation);
        let (expected, actual) = (self.context.ordinal(), context.ordinal());
        if expected == actual {
            return Err(origin.invalid(format!(
                "`{argument}` is not in the GPU's primary context, the only one that NCCL uses. \
                 Make it from `CudaContext::new`"
            )));
        }
        Err(Error::WrongDevice {
            origin,
            argument,
            expected,
            actual,
        })
    }
}

/// Checks one call against its communicator.
#[derive(Clone, Copy)]
pub(crate) struct Validator<'c> {
    pub comm: &'c CommInfo,
    pub kind: Kind,
}

impl Validator<'_> {
    #[inline]
    pub(crate) fn origin(&self) -> Origin {
        self.comm.origin(self.kind.name())
    }

    #[inline]
    pub(crate) fn signature(&self, count: usize, data_type: DataType, peers: Peers) -> Signature {
        Signature {
            count: Some(count),
            data_type: Some(data_type),
            peers,
            ..Signature::of(self.kind)
        }
    }

    #[inline(always)]
    pub(crate) fn reducing(&self, signature: Signature, operator: Operator) -> Result<Signature> {
        let expected = signature.data_type.expect("a reduction has a type");
        if matches!(expected, DataType::I16 | DataType::U16) {
            return Err(self.origin().invalid(format!(
                "NCCL can move {expected} but not reduce it. Convert it to a 32-bit type first"
            )));
        }
        if expected.is_fp8() {
            self.comm
                .caller(self.kind.name())
                .require_version("reducing fp8", Version::new(2, 24, 3))?;
        }
        if let Operator::PreMulSum { data_type, .. } = operator {
            self.same_type("op", expected, data_type)?;
            if expected.is_fp8() && self.comm.workarounds.has(Fault::NoFp8ScalingOnOneRank) {
                return Err(self.origin().invalid(
                    "NCCL has no kernel for a `PreMulSum` of fp8 on one rank. Scale the buffer yourself",
                ));
            }
        }
        if self.comm.is_reproducible && expected.is_float() {
            self.reproducible(expected, operator)?;
        }
        Ok(Signature {
            operator: Some(operator.name()),
            ..signature
        })
    }

    /// Refuses a reduction of floats whose result would depend on the order that NCCL chooses.
    fn reproducible(&self, data_type: DataType, operator: Operator) -> Result<()> {
        match operator {
            Operator::Plain(ReduceOp::Min | ReduceOp::Max) => Ok(()),
            Operator::Plain(op) if self.comm.kernels.paths().covers(data_type, op) => Ok(()),
            _ => Err(self.origin().invalid(format!(
                "its {} of {data_type} would not be reproducible. `reproducible` covers only the \
                 `Sum` and `Avg` of f32, f16 and bf16: use one of those, or a \
                 communicator without that option",
                operator.name()
            ))),
        }
    }

    #[inline]
    pub(crate) fn rank(&self, argument: &'static str, rank: usize) -> Result<()> {
        self.origin().rank_below(argument, rank, self.comm.size)
    }

    #[inline]
    pub(crate) fn length(
        &self,
        buffer: &'static str,
        actual: usize,
        expected: usize,
    ) -> Result<()> {
        if actual == expected {
            return Ok(());
        }
        Err(Error::Length {
            origin: self.origin(),
            buffer,
            expected,
            actual,
        })
    }

    /// The length of one `part` for each rank.
    pub(crate) fn whole(&self, part: &Operand<'_>) -> Result<usize> {
        self.fits(part.len as u128 * self.comm.size as u128, part.data_type)
    }

    /// The length of one rank's part of `whole`.
    pub(crate) fn part(&self, buffer: &'static str, whole: &Operand<'_>) -> Result<usize> {
        if whole.len.is_multiple_of(self.comm.size) {
            return Ok(whole.len / self.comm.size);
        }
        Err(Error::Indivisible {
            origin: self.origin(),
            buffer,
            actual: whole.len,
            size: self.comm.size,
        })
    }

    #[inline]
    pub(crate) fn fits(&self, len: u128, data_type: DataType) -> Result<usize> {
        let bytes = len * data_type.size() as u128;
        if bytes <= isize::MAX as u128 {
            return Ok(len as usize);
        }
        Err(Error::Overflow {
            origin: self.origin(),
            actual: bytes,
        })
    }

    /// Gives the call of an `OwnParts` the plan for its path. Its longest part has so many elements.
    pub(super) fn with_own_parts<'a, E>(
        &self,
        mut call: Call<'a, E>,
        own: Option<(AllReducePath, usize)>,
    ) -> Result<Call<'a, E>> {
        if let Some(((path, len), data_type)) = own.zip(call.signature.data_type) {
            let plan = Plan {
                has_input: call.plan.has_input,
                ..Plan::SIMPLE
            };
            let bytes = (len * data_type.size(), call.operands[0].bytes());
            let plan = (self.comm.kernels).prepare_parts(path, bytes, plan);
            call.plan = plan.map_err(|error| self.origin().cuda(error))?;
        }
        Ok(call)
    }

    /// The buffer that only the root uses, with its length checked there and ignored elsewhere.
    pub(crate) fn on_root<'a>(
        &self,
        root: usize,
        buffer: &'static str,
        operand: Option<Operand<'a>>,
        expected: usize,
    ) -> Result<Option<Operand<'a>>> {
        if self.comm.rank != root {
            return Ok(None);
        }
        let operand = operand.ok_or(Error::MissingRootBuffer {
            origin: self.origin(),
            buffer,
        })?;
        self.length(buffer, operand.len, expected)?;
        Ok(Some(operand))
    }

    /// Makes the checks that every buffer needs, and builds the call.
    #[inline(always)]
    pub(crate) fn call<'a, E: Enqueue>(
        &self,
        signature: Signature,
        input: Option<Operand<'a>>,
        output: Option<Operand<'a>>,
        enqueue: E,
    ) -> Result<Call<'a, E>> {
        let (mut operands, has_input) = (ArrayVec::new(), input.is_some());
        if let Some(input) = input {
            self.buffer("src", &input, signature.data_type)?;
            operands.push(input);
        }
        if let Some(output) = output {
            self.buffer("dst", &output, signature.data_type)?;
            operands.push(output);
        }
        Ok(Call {
            signature,
            operands,
            plan: Plan {
                has_input,
                ..Plan::SIMPLE
            },
            enqueue,
        })
    }

    #[inline(always)]
    pub(crate) fn buffer(
        &self,
        argument: &'static str,
        operand: &Operand<'_>,
        expected: Option<DataType>,
    ) -> Result<()> {
        self.same_type(
            argument,
            expected.unwrap_or(operand.data_type),
            operand.data_type,
        )?;
        // No element is larger than a `u64`.
        if operand.len > isize::MAX as usize / size_of::<u64>() {
            self.fits(operand.len as u128, operand.data_type)?;
        }
        if let (&Memory::Raw(address), 1..) = (&operand.memory, operand.len) {
            self.addressable(argument, address, operand.data_type)?;
        }
        match operand.stream() {
            Some(stream) => self
                .comm
                .same_device(self.kind.name(), argument, stream.context()),
            None => Ok(()),
        }
    }

    /// A kernel that faults on a raw address would take the whole CUDA context with it.
    #[inline]
    fn addressable(&self, argument: &str, address: u64, data_type: DataType) -> Result<()> {
        let size = data_type.size();
        let problem = if address == 0 {
            format!("`{argument}` is a null pointer")
        } else if !address.is_multiple_of(size as u64) {
            format!("`{argument}` is at {address:#x}, but {data_type} needs a multiple of {size}")
        } else {
            return Ok(());
        };
        Err(self.origin().invalid(problem))
    }

    #[inline]
    fn same_type(
        &self,
        argument: &'static str,
        expected: DataType,
        actual: DataType,
    ) -> Result<()> {
        if expected == actual {
            return Ok(());
        }
        Err(Error::TypeMismatch {
            origin: self.origin(),
            argument,
            expected,
            actual,
        })
    }
}
