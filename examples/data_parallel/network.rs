//! A small network of dense layers, and its kernels.

use std::sync::Arc;

use nccl::cudarc::driver::{CudaModule, CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use nccl::cudarc::nvrtc::Ptx;
use nccl::{Bucket, Comm, MemoryKind};

use crate::Result;

pub const WIDTHS: [usize; 4] = [16, 128, 128, 4];

pub struct Layer {
    /// The weights, then the biases.
    pub parameters: Bucket<f32>,
    pub gradients: Bucket<f32>,
}

pub struct Network {
    pub layers: Vec<Layer>,
    /// The batch, then each layer's output.
    activations: Vec<CudaSlice<f32>>,
    /// The loss's gradient at each of them.
    deltas: Vec<CudaSlice<f32>>,
    targets: CudaSlice<f32>,
    rows: u32,
    stream: Arc<CudaStream>,
    module: Arc<CudaModule>,
}

/// Launches a kernel of kernels.cu with one thread for each of `count` results.
macro_rules! launch {
    ($network:ident.$kernel:ident[$count:expr]($($argument:expr),*)) => {{
        let kernel = $network.module.load_function(stringify!($kernel))?;
        let config = LaunchConfig::for_num_elems($count as u32);
        let mut launch = $network.stream.launch_builder(&kernel);
        $(launch.arg($argument);)*
        // SAFETY: the arguments are the kernel's, and `Network::new` sized the buffers to match.
        unsafe { launch.launch(config) }?;
    }};
}

/// Repeatable numbers between -1 and 1.
pub fn noise(seed: usize, len: usize) -> Vec<f32> {
    let value =
        |i: usize| ((seed as f64 * 78.233 + i as f64 * 12.9898).sin() * 43758.5).fract() as f32;
    (0..len).map(value).collect()
}

impl Network {
    pub fn new(comm: &Comm, seed: usize, batch: &[f32], targets: &[f32]) -> Result<Self> {
        let (stream, rows) = (Arc::clone(comm.stream()), batch.len() / WIDTHS[0]);
        assert_eq!(targets.len(), rows * WIDTHS[WIDTHS.len() - 1]);
        let mut layers = Vec::new();
        for (index, widths) in WIDTHS.windows(2).enumerate() {
            let lens = [widths[0] * widths[1], widths[1]];
            let mut parameters = comm.alloc_bucket(&lens, MemoryKind::Plain)?;
            let scale = (widths[0] as f32).sqrt().recip();
            let weights: Vec<_> = noise(10 * seed + index, lens[0])
                .iter()
                .map(|w| w * scale)
                .collect();
            stream.memcpy_htod(&weights, &mut parameters.tensors_mut()[0])?;
            let gradients = comm.alloc_bucket(&lens, MemoryKind::Registered)?;
            layers.push(Layer {
                parameters,
                gradients,
            });
        }
        let per_width = || {
            WIDTHS
                .iter()
                .map(|width| stream.alloc_zeros(rows * width))
                .collect::<std::result::Result<Vec<_>, _>>()
        };
        let (mut activations, deltas) = (per_width()?, per_width()?);
        stream.memcpy_htod(batch, &mut activations[0])?;
        Ok(Self {
            layers,
            activations,
            deltas,
            targets: stream.clone_htod(targets)?,
            rows: rows as u32,
            module: stream
                .context()
                .load_module(Ptx::from_src(include_str!("kernels.ptx")))?,
            stream,
        })
    }

    pub fn forward(&mut self) -> Result {
        let (rows, last) = (self.rows, self.layers.len());
        for (index, layer) in self.layers.iter().enumerate() {
            let (p, (inputs, outputs)) = (layer.parameters.tensors(), shape(index));
            let [x, y] = self.activations.get_disjoint_mut([index, index + 1])?;
            launch!(self.forward[y.len()](
                &*x, &p[0], &p[1], y, &rows, &inputs, &outputs
            ));
        }
        let (y, dy, outputs) = (
            &self.activations[last],
            &mut self.deltas[last],
            shape(last - 1).1,
        );
        launch!(self.loss_gradient[y.len()](
            y,
            &self.targets,
            dy,
            &rows,
            &outputs
        ));
        Ok(())
    }

    pub fn backward(&mut self, index: usize) -> Result {
        let (rows, (inputs, outputs), x) = (self.rows, shape(index), &self.activations[index]);
        let Layer {
            parameters,
            gradients,
        } = &mut self.layers[index];
        let [dx, dy] = self.deltas.get_disjoint_mut([index, index + 1])?;
        let (p, mut g) = (parameters.tensors(), gradients.tensors_mut());
        let [dw, db] = g.get_disjoint_mut([0, 1])?;
        launch!(self.parameter_gradients[(inputs + 1) * outputs](
            x, &*dy, dw, db, &rows, &inputs, &outputs
        ));
        launch!(self.input_gradient[x.len()](
            x, &p[0], &*dy, dx, &rows, &inputs, &outputs
        ));
        Ok(())
    }

    pub fn descend(&mut self, rate: f32) -> Result {
        for Layer {
            parameters,
            gradients,
        } in &mut self.layers
        {
            let (mut parameters, gradients) = (parameters.as_view_mut(), gradients.as_view());
            let count = gradients.len() as u32;
            launch!(self.descend[count](
                &mut parameters,
                &gradients,
                &rate,
                &count
            ));
        }
        Ok(())
    }

    /// The mean squared error of the last forward pass.
    pub fn loss(&self) -> Result<f32> {
        let outputs = self
            .stream
            .clone_dtoh(&self.activations[self.layers.len()])?;
        let targets = self.stream.clone_dtoh(&self.targets)?;
        let squares = outputs
            .iter()
            .zip(&targets)
            .map(|(y, target)| (y - target).powi(2));
        Ok(squares.sum::<f32>() / targets.len() as f32)
    }
}

fn shape(layer: usize) -> (u32, u32) {
    (WIDTHS[layer] as u32, WIDTHS[layer + 1] as u32)
}
