//! Host models of the project's kernels. To add one, list it in [`KERNELS`].

mod arithmetic;
mod experts;
mod groups;
mod link;
mod local;
mod pack;
mod peer;
mod routing;

use crate::cuda::kernel::Kernel;

const EMPTY: Kernel = Kernel {
    name: "nccl_rs_empty",
    parameter_sizes: &[],
    uses: |_| Vec::new(),
    run: |_| {},
};

pub static KERNELS: &[Kernel] = &[
    EMPTY,
    pack::PACK,
    local::sum("nccl_rs_sum_f32"),
    local::sum("nccl_rs_sum_f16"),
    local::sum("nccl_rs_sum_bf16"),
    local::norm("nccl_rs_norm_f32"),
    local::norm("nccl_rs_norm_f16"),
    local::norm("nccl_rs_norm_bf16"),
    peer::all_reduce("nccl_rs_all_reduce_f32"),
    peer::all_reduce("nccl_rs_all_reduce_f16"),
    peer::all_reduce("nccl_rs_all_reduce_bf16"),
    peer::parts("nccl_rs_one_shot"),
    peer::parts("nccl_rs_pipeline"),
    peer::parts("nccl_rs_direct"),
    peer::DELAY,
    experts::DISPATCH,
    experts::COMBINE,
    experts::DISPATCH_IN_PACKETS,
    experts::COMBINE_IN_PACKETS,
    experts::OFFER_CHOICES,
    experts::KEEP_OWN_CHOICES,
    experts::ADD_RESULTS,
    groups::COUNT,
    groups::PLACE,
    groups::FILL,
    groups::WEIGH,
];
