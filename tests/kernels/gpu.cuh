// The same as cpu.h, for ranks that share the first GPU, with a stream each.
#pragma once

#include <chrono>
#include <memory>

constexpr const char* MACHINE = "one GPU that the ranks share";
constexpr unsigned DEFAULT_CALLS = 100'000, CALLS_PER_DEFINITION = 256;
constexpr unsigned SLOTS = 4096, BLOCKS = 4, MOST_THREADS = 512, HELPER_BLOCKS = 4, HELPER_THREADS = 512;

#define DEVICE_VARIABLE __device__

// Now and then, holds a warp up for longer than a call takes.
__device__ inline void stall() {
    const unsigned chance = unsigned(clock64()) * 0x9e3779b9u;
    if (chance >> 23 == 0) __nanosleep(chance >> 8 & 0x7fff);
}

inline void require(cudaError_t status) {
    if (status == cudaSuccess) return;
    fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
    exit(1);
}

inline cudaStream_t streams[8];

inline void start_machine() {
    // No rank may wait for another's kernel to load, or stand behind it in one hardware queue.
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    for (cudaStream_t& stream : streams) require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
}

template <typename T>
void set_variable(T& variable, T value) {
    require(cudaMemcpyToSymbol(variable, &value, sizeof value));
    require(cudaDeviceSynchronize());
}

inline std::shared_ptr<char> allocate(size_t bytes, bool is_pinned) {
    void* memory;
    require(is_pinned ? cudaMallocHost(&memory, bytes) : cudaMalloc(&memory, bytes));
    require(cudaMemset(memory, 0, bytes));
    require(cudaDeviceSynchronize());
    return {(char*)memory, is_pinned ? cudaFreeHost : cudaFree};
}

inline void name_inbox(unsigned, const char*, size_t) {}

struct Call;
struct Parts;
struct Transfer;

template <typename Function, typename... Arguments>
void launch(unsigned rank, Function kernel, unsigned blocks, unsigned threads, Arguments... arguments) {
    cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    // As in the library, only the kernels that reach the peers start early.
    const unsigned is_early = ((std::is_same_v<Arguments, Call> || std::is_same_v<Arguments, Parts> || std::is_same_v<Arguments, Transfer>) || ...);
    const cudaLaunchConfig_t config{blocks, threads, 0, streams[rank], &early, is_early};
    require(cudaLaunchKernelEx(&config, kernel, arguments...));
}

inline bool finish(int seconds = 5) {
    const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(seconds);
    for (cudaStream_t stream : streams) {
        for (cudaError_t status; (status = cudaStreamQuery(stream)) != cudaSuccess;) {
            if (status != cudaErrorNotReady) require(status);
            if (std::chrono::steady_clock::now() > limit) return false;
        }
    }
    return true;
}
