//! Prints how many GPUs the driver sees.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("{}", nccl::cudarc::driver::CudaContext::device_count()?);
    Ok(())
}
