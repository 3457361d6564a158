"""Rank 1 of the example `with_python`, whose Rust half starts it."""

import ctypes
import platform
import sys
from collections.abc import Sequence


def main(library: str, device: int) -> None:
    # All ranks must run one NCCL version. CuPy takes the library that is already loaded.
    ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
    import cupy
    from cupy.cuda import nccl

    unique_id: Sequence[int] = bytes.fromhex(sys.stdin.readline())
    if int(cupy.__version__.split(".")[0]) < 14:
        # It takes a tuple of C chars, which are signed on x86.
        signed = platform.machine() == "x86_64"
        unique_id = tuple(byte - 256 if signed and byte > 127 else byte for byte in unique_id)
    cupy.cuda.Device(device).use()
    comm = nccl.NcclCommunicator(2, unique_id, 1)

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
