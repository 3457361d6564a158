// All that the kernels say in PTX. tests/kernels replaces this file to run them on a CPU.
#ifndef NCCL_RS_PRIMITIVES
#define NCCL_RS_PRIMITIVES

// The two words are separate accesses, which may arrive in either order.
__device__ inline void store_to_system(char* to, unsigned long long first, unsigned long long second) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(first), "l"(second) : "memory");
}

__device__ inline void load_from_system(const char* from, unsigned long long& first, unsigned long long& second) {
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(from) : "memory");
}

// `to` is aligned. The compiler would split some plain assignments into four stores.
__device__ inline void store_16_bytes_if(bool is_wanted, char* to, const unsigned (&words)[4]) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }"
                 ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(unsigned(is_wanted)) : "memory");
}

// The cache drops these bytes before others, so a large buffer does not push the inbox out of it.
__device__ inline void stream_16_bytes_if(bool is_wanted, char* to, const unsigned (&words)[4]) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.cs.v4.u32 [%0], {%1, %2, %3, %4}; }"
                 ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(unsigned(is_wanted)) : "memory");
}

// It streams too. With a branch in its place, the compiler would use one vector before it loads the next.
__device__ inline void load_16_bytes_if(bool is_wanted, const char* from, unsigned (&words)[4]) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(from), "r"(unsigned(is_wanted))
                 : "memory");
}

__device__ inline void store_release(unsigned long long* to, unsigned long long value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

__device__ inline unsigned long long load_acquire(const unsigned long long* from) {
    unsigned long long value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

// From Hopper on, a kernel may be launched while the one before it in its stream is still ending.
// Such a kernel must do this before it touches memory.
__device__ inline void await_last_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__device__ inline float widen_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned narrow_f16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#if __CUDA_ARCH__ >= 800
#define NCCL_RS_HAS_BF16
__device__ inline unsigned narrow_bf16_pair(float low, float high) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}
#endif

// 32 floats that a block's threads share.
__device__ inline float* block_floats() {
    __shared__ float floats[32];
    return floats;
}

#endif
