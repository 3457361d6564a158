//! An address or a data type of the program's own choosing needs `unsafe`.

fn main() {
    let _ = nccl::RawBuffer::new(16, 1 << 40, nccl::DataType::F64); // E0133
}
