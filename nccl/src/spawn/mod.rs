//! Starting a rank for each GPU, as threads or as processes.

mod children;
mod devices;
mod failure;
mod processes;
mod relay;
mod threads;

pub use processes::spawn_processes;
pub use threads::spawn_threads;
