//! A Rust rank and a Python rank (CuPy) in one communicator. It needs a GPU, and CuPy in `python3`.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use nccl::cudarc::driver::CudaContext;
use nccl::{Comm, ReduceOp, UniqueId};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpus = nccl::device_count()?;
    let id = UniqueId::new()?;

    let mut python = Command::new("python3");
    python
        .args(["-c", include_str!("with_python.py")])
        .arg(nccl::sys::load()?.path());
    if gpus > 1 {
        python.arg("1");
    } else {
        // NCCL lets ranks share a GPU if it takes them for different hosts.
        python.arg("0").env("NCCL_HOSTID", "python");
    }
    // Through a pipe, because other users can read a command line.
    let mut python = python.stdin(Stdio::piped()).spawn()?;
    writeln!(python.stdin.take().ok_or("Python has no stdin")?, "{id}")?;

    if let Err(error) = rust_rank(&id) {
        python.kill()?;
        return Err(error);
    }
    if !python.wait()?.success() {
        return Err("the Python rank failed".into());
    }
    Ok(())
}

fn rust_rank(id: &UniqueId) -> Result<(), Box<dyn std::error::Error>> {
    let stream = CudaContext::new(0)?.default_stream();
    // Checking mode makes calls of its own, which a Python rank would not match.
    let builder = Comm::builder()
        .check(false)
        .timeout(Duration::from_secs(60));
    let comm = builder.init(stream.clone(), id, 0, 2)?;

    let mut values = stream.clone_htod(&Vec::from_iter(0..1024))?;
    comm.all_reduce_in_place(&mut values, ReduceOp::Sum)?;
    comm.synchronize()?;

    if stream.clone_dtoh(&values)? != Vec::from_iter((0..1024_i32).map(|i| 101 * i)) {
        return Err("rank 0 has wrong sums".into());
    }
    println!("rank 0 of 2: Rust's sums are right");
    Ok(())
}
