"""Rank 1 of the example `with_python`, whose Rust half starts it."""

import ctypes
import sys


def main(library: str, device: int) -> None:
    # All ranks must run one NCCL version. CuPy takes the library that is already loaded.
    ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
    import cupy
    from cupy.cuda import nccl

    cupy.cuda.Device(device).use()
    comm = nccl.NcclCommunicator(2, bytes.fromhex(sys.stdin.readline()), 1)

    values = cupy.asarray([100 * i for i in range(1024)], dtype=cupy.int32)
    stream = cupy.cuda.get_current_stream()
    address = values.data.ptr
    comm.allReduce(address, address, values.size, nccl.NCCL_INT32, nccl.NCCL_SUM, stream.ptr)
    stream.synchronize()
    comm.destroy()

    if values.tolist() != [101 * i for i in range(1024)]:
        sys.exit("rank 1 has wrong sums")
    print("rank 1 of 2: Python's sums are right")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
