"""PyTorch's and CuPy's host time for one in-place all-reduce on one rank, each on its own NCCL."""

import statistics
import time
from collections.abc import Callable
from importlib import import_module

ROUNDS = 101
CALLS = 100


def report(name: str, call: Callable[[], object], wait: Callable[[], object]) -> None:
    times = []
    for _ in range(ROUNDS + 1):
        wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) * 1e6 / CALLS)
    wait()
    low, median, high = statistics.quantiles(times[1:])
    print(f"| {name} | {median:.2f} ({low:.2f} to {high:.2f}) |")


def pytorch() -> None:
    torch, distributed = import_module("torch"), import_module("torch.distributed")
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    tensor = torch.ones(1024, device="cuda")
    version = ".".join(map(str, torch.cuda.nccl.version()))
    name = f"PyTorch {torch.__version__}, NCCL {version}"
    report(name, lambda: distributed.all_reduce(tensor), torch.cuda.synchronize)
    distributed.destroy_process_group()


def cupy() -> None:
    cupy, nccl = import_module("cupy"), import_module("cupy.cuda.nccl")
    comm, stream = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0), cupy.cuda.Stream()
    array = cupy.zeros(1024, dtype="float32")
    code = nccl.get_version()
    name = f"CuPy {cupy.__version__}, NCCL {code // 10000}.{code // 100 % 100}.{code % 100}"
    address = array.data.ptr
    arguments = (address, address, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
    report(name, lambda: comm.allReduce(*arguments), stream.synchronize)


print("\nHost time for each call from Python\n\n| Library | µs (quartiles) |\n|---|---|")
for measure in (pytorch, cupy):
    try:
        measure()
    except ImportError as error:
        print(f"| {measure.__name__} | not measured: {error} |")
