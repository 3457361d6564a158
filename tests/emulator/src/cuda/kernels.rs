//! Host models of the project's kernels. To add one, list it in [`KERNELS`].

#![allow(dead_code, reason = "each model uses only part of a launch")]

use super::heap::Span;

pub static KERNELS: &[Kernel] = &[];

pub struct Kernel {
    pub name: &'static str,
    /// The size in bytes of each parameter. They are copied when the kernel is launched.
    pub parameter_sizes: &'static [usize],
    /// Does the work of the whole grid, when the stream gets to it.
    pub run: fn(&Launch),
}

pub struct Launch {
    pub name: &'static str,
    pub device: i32,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub parameters: Vec<Vec<u8>>,
}

impl Launch {
    /// A parameter's bytes, for `u64::from_ne_bytes` and its like.
    pub fn parameter<const N: usize>(&self, index: usize) -> [u8; N] {
        self.parameters[index][..].try_into().unwrap()
    }

    /// Device memory, checked at each read and write.
    pub fn memory(&self, address: u64, len: usize) -> Span {
        Span::new(self.name, self.device, address, len)
    }
}
