//! Finds CUDA and NCCL, or builds NCCL, for nccl-sys.
