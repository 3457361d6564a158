//! The experts themselves, which is all that a user has to write.

use nccl::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use nccl::cudarc::nvrtc::Ptx;
use nccl::{Comm, Recorder};

use crate::SHAPE;

const WIDTH: usize = SHAPE.hidden;

pub struct Kernel {
    function: CudaFunction,
    stream: std::sync::Arc<CudaStream>,
}

impl Kernel {
    pub fn load(comm: &Comm) -> nccl::Result<Self> {
        let (stream, ptx) = (
            comm.stream().clone(),
            Ptx::from_src(include_str!("kernels.ptx")),
        );
        let function = stream
            .context()
            .load_module(ptx)?
            .load_function("run_experts")?;
        Ok(Self { function, stream })
    }

    /// # Safety
    /// The addresses are the kernel's first four arguments, for so many grouped `rows`, and belong to the
    /// graph. This value outlives the graph.
    pub unsafe fn record(
        &self,
        recorder: &Recorder,
        addresses: [u64; 4],
        rows: usize,
    ) -> nccl::Result<()> {
        // SAFETY: the stream is used only here, and the caller vouches for the memory.
        let captured = unsafe {
            self.stream
                .context()
                .wrap_borrowed_stream(recorder.stream())
        };
        let numbers = [SHAPE.experts / recorder.size(), WIDTH].map(|number| number as u32);
        let mut launch = captured.launch_builder(&self.function);
        addresses.iter().for_each(|address| _ = launch.arg(address));
        numbers.iter().for_each(|number| _ = launch.arg(number));
        // SAFETY: these are the kernel's arguments.
        unsafe { launch.launch(LaunchConfig::for_num_elems((rows * WIDTH) as u32)) }?;
        Ok(())
    }
}

/// What the kernel does, for a machine with no GPU.
pub fn describe_to_the_emulator() {
    nccl_emulator::model("run_experts", |launch| {
        let experts = launch.argument::<u32>(4) as usize;
        let len = (SHAPE.experts / experts * SHAPE.max_tokens * SHAPE.top_k) * WIDTH;
        let (rows, offsets) = (
            launch.input::<f32>(0, len),
            launch.input::<i32>(1, experts + 1),
        );
        let (matrices, y) = (
            launch.input::<f32>(2, experts * WIDTH * WIDTH),
            launch.output::<f32>(3, len),
        );
        move || {
            let (rows, offsets, matrices) = (rows.read(), offsets.read(), matrices.read());
            y.update(|y| {
                for (ends, matrix) in offsets.windows(2).zip(matrices.chunks(WIDTH * WIDTH)) {
                    for i in ends[0] as usize * WIDTH..ends[1] as usize * WIDTH {
                        let terms = (0..WIDTH)
                            .map(|k| rows[i / WIDTH * WIDTH + k] * matrix[k * WIDTH + i % WIDTH]);
                        y[i] = terms.sum::<f32>().max(0.0);
                    }
                }
            })
        }
    });
}
