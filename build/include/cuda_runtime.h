/* All that nccl.h needs of CUDA, so that it can be read without a toolkit. */
#pragma once
#include <stddef.h>
#define __CUDA_BF16_TYPES_EXIST__
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
