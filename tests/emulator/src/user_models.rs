//! Rust closures that stand in for a user's kernels.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use crate::boundary::{Ptr, lock, violation};
use crate::cuda::heap::Span;
use crate::cuda::races::Mode;
use crate::cuda::work::{self, Uses, Work};

pub(crate) type Model = Arc<dyn Fn(Launch) -> Work + Send + Sync>;

static MODELS: Mutex<BTreeMap<&str, Model>> = Mutex::new(BTreeMap::new());

/// Makes `model` stand in for the kernel called `name`, in any module, from now on.
///
/// `model` runs when the kernel is launched, and says which arguments and memory it takes. The
/// closure that it returns does the whole grid's work, when the stream gets to it.
///
/// ```
/// // __global__ void scale(float *x, unsigned len, float factor)
/// nccl_emulator::model("scale", |launch| {
///     let (len, factor) = (launch.argument::<u32>(1), launch.argument::<f32>(2));
///     let x = launch.output::<f32>(0, len as usize);
///     move || x.update(|x| x.iter_mut().for_each(|x| *x *= factor))
/// });
/// ```
///
/// The model is the kernel's signature, which a launch's `unsafe` block promises to match. A panic
/// in it ends the process, as a kernel's fault would end the context.
pub fn model<R: Fn() + Send + Sync + 'static>(
    name: &'static str,
    model: impl Fn(&mut Launch) -> R + Send + Sync + 'static,
) {
    let launch = move |mut launch: Launch| {
        let run = unless_it_panics(name, || model(&mut launch));
        work::new(launch.uses, move || unless_it_panics(name, &run))
    };
    lock(&MODELS).insert(name, Arc::new(launch));
}

pub(crate) fn find(name: &str) -> Option<(&'static str, Model)> {
    let models = lock(&MODELS);
    let (name, model) = models.get_key_value(name)?;
    Some((name, model.clone()))
}

/// A test's captured output would be lost with the process, so the message is said again.
fn unless_it_panics<T>(name: &str, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str);
        let message = message.or(payload.downcast_ref().copied());
        violation!(
            "the model of {name} panicked: {}",
            message.unwrap_or_default()
        )
    })
}

/// One launch of a kernel that has a [`model`].
pub struct Launch {
    pub(crate) name: &'static str,
    pub(crate) device: i32,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) arguments: Ptr<Ptr<u8>>,
    pub(crate) uses: Uses,
}

impl Launch {
    /// The number of blocks in each dimension.
    pub fn grid(&self) -> [u32; 3] {
        self.grid
    }

    /// The number of a block's threads in each dimension.
    pub fn block(&self) -> [u32; 3] {
        self.block
    }

    /// The value of the argument at `index`, from 0.
    pub fn argument<T: Pod>(&self, index: usize) -> T {
        bytemuck::pod_read_unaligned(&self.arguments.read(index + 1)[index].read(size_of::<T>()))
    }

    /// The `len` elements that the argument at `index` points to, which the kernel only reads.
    pub fn input<T: Pod>(&mut self, index: usize, len: usize) -> Input<T> {
        self.memory(index, len, Mode::Read)
    }

    /// The `len` elements that the argument at `index` points to, which the kernel writes.
    pub fn output<T: Pod>(&mut self, index: usize, len: usize) -> Output<T> {
        Output(self.memory(index, len, Mode::Write))
    }

    fn memory<T>(&mut self, index: usize, len: usize, mode: Mode) -> Input<T> {
        let bytes = len.saturating_mul(size_of::<T>());
        let span = Span::new(self.name, self.device, self.argument(index), bytes);
        self.uses.push((span, mode));
        Input(span, PhantomData)
    }
}

/// Device memory that a model reads.
pub struct Input<T>(Span, PhantomData<fn() -> T>);

impl<T: Pod> Input<T> {
    /// A copy of the elements as they are now.
    pub fn read(&self) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.0.read())
    }
}

/// Device memory that a model writes.
pub struct Output<T>(Input<T>);

impl<T: Pod> Output<T> {
    /// Lends the elements to `change`, and stores what it leaves.
    pub fn update(&self, change: impl FnOnce(&mut [T])) {
        let mut values = self.0.read();
        change(&mut values);
        self.write(&values);
    }

    /// Replaces all elements. Unlike `update` it reads none, so [`garbage`](crate::garbage) that
    /// they held is gone.
    pub fn write(&self, values: &[T]) {
        self.0.0.write(bytemuck::cast_slice(values));
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}<<<{:?}, {:?}>>>", self.name, self.grid, self.block)
    }
}
