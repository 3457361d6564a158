"""A rank that speaks this crate's first protocol, as far as a rank of today's lets it get.

It takes its rank and channel from the same variables. With the argument `later` it sends more
after its hello, as a later protocol may. As a client, it fails unless it is refused.
"""

import ctypes
import hmac
import os
import socket
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

MAGIC = b"nccl-rs1"
NO_ID, GAVE_UP = (bytes([tag]).ljust(129, b"\0") for tag in (5, 8))
NONCE = os.urandom(16)


def digest(data: bytes) -> bytes:
    state = 0x6C62272E07BB014262B821756295C58D
    for byte in data:
        state = (state ^ byte) * (2**88 + 0x13B) % 2**128
    return state.to_bytes(16, "little")


TOPIC = digest(bytes(16) + os.environ.get("NCCL_RS_JOB", "").encode())


def hello(rank: int) -> bytes:
    return NONCE + digest(b"") + struct.pack("<II", rank, int(os.environ["WORLD_SIZE"]))


def wait_for(attempt: Callable[[], T | None]) -> T:
    while True:
        try:
            if found := attempt():
                return found
        except (ConnectionRefusedError, FileNotFoundError):
            pass
        time.sleep(0.01)


def over_tcp(address: tuple[str, int], rank: int) -> None:
    def signed(nonce: bytes, message: bytes) -> bytes:
        return message + hmac.digest(hmac.digest(b"", TOPIC, "sha256"), nonce + message, "sha256")

    if rank == 0:
        with socket.create_server(address) as server, server.accept()[0] as peer:
            peer.sendall(MAGIC + NONCE)
            theirs = peer.recv(72, socket.MSG_WAITALL)
            assert theirs == signed(NONCE, theirs[:40]) and theirs[16:32] != digest(b"")
            peer.sendall(signed(theirs[:16], GAVE_UP))
        return
    peer = wait_for(lambda: socket.create_connection(address))
    greeting = peer.recv(24, socket.MSG_WAITALL)
    assert greeting.startswith(MAGIC)
    peer.sendall(signed(greeting[8:], hello(rank)) + bytes(5000 * ("later" in sys.argv)))
    reply = peer.recv(161, socket.MSG_WAITALL)
    assert reply != bytes(161), "turned away"
    assert reply == signed(NONCE, NO_ID)


class Folder:
    def __init__(self, parent: str) -> None:
        self.path = Path(parent, f"nccl-rs-{os.geteuid()}")
        self.path.mkdir(0o700, exist_ok=True)

    def get(self, name: str) -> bytes | None:
        return next((file.read_bytes() for file in self.path.glob(f"{name}*")), None)

    def set(self, name: str, value: bytes) -> None:
        (self.path / "draft").write_bytes(value)
        (self.path / "draft").rename(self.path / name)


class TorchStore:
    def __init__(self, address: tuple[str, int]) -> None:
        self.stream = socket.create_connection(address).makefile("rwb")
        self.stream.write(struct.pack("=BI", 0, 0x3C85F7CE))

    def request(self, kind: int, name: str, *values: bytes) -> None:
        fields = [f"/nccl-rs/{name}".encode(), *values]
        self.stream.write(bytes([kind]) + b"".join(struct.pack("Q", len(f)) + f for f in fields))
        self.stream.flush()

    def get(self, name: str) -> bytes | None:
        self.request(2, name, b"-", b"-")
        value = self.stream.read(*struct.unpack("Q", self.stream.read(8)))
        return None if value == b"-" else value

    def set(self, name: str, value: bytes) -> None:
        self.request(9 if name.endswith("inbox") else 1, name, value)
        self.get(name)


def in_store(store: Folder | TorchStore, rank: int) -> None:
    def key(number: bytes, suffix: str) -> str:
        return f"{number[::-1].hex()}.{suffix}"

    if rank == 0:
        store.set(key(TOPIC, "call.0"), NONCE)
        theirs = wait_for(lambda: store.get(key(NONCE, "inbox")))
        assert len(theirs) == 41 and theirs[16:32] != digest(b"")
        store.set(key(theirs[:16], "verdict"), GAVE_UP)
        return
    answered: set[bytes] = set()

    def reply() -> bytes | None:
        if (server := store.get(key(TOPIC, "call.0"))) and server not in answered:
            answered.add(server)
            store.set(key(server, "inbox"), hello(rank) + b"\1")
        return store.get(key(NONCE, "verdict"))

    assert wait_for(reply) == NO_ID


def through_pmi() -> None:
    with socket.socket(fileno=int(os.environ["PMI_FD"])).makefile("rw") as stream:
        for command in ["init pmi_version=1 pmi_subversion=1", "barrier_in", "finalize"]:
            print(f"cmd={command}", file=stream, flush=True)
            stream.readline()


def through_pmix() -> None:
    pmix, own = ctypes.CDLL("libpmix.so.2"), ctypes.create_string_buffer(260)
    text = ctypes.create_string_buffer(b"0" * 256)
    value = struct.pack("HP16x", 3, ctypes.addressof(text))
    collect = struct.pack("512sI4xH6x?23x", b"pmix.collect", 0, 1, True)
    none, one = ctypes.c_size_t(0), ctypes.c_size_t(1)
    assert pmix.PMIx_Init(own, None, none) == 0
    assert pmix.PMIx_Put(3, b"nccl-rs-1", value) == pmix.PMIx_Commit() == 0
    job = own.raw[:256] + struct.pack("I", 2**32 - 2)
    assert pmix.PMIx_Fence(job, one, collect, one) == 0
    pmix.PMIx_Finalize(None, none)


def main() -> None:
    place = os.environ.get("NCCL_RS_RENDEZVOUS", "")
    if not place:
        return through_pmix() if "PMIX_NAMESPACE" in os.environ else through_pmi()
    rank = int(os.environ["RANK"])
    if place == "torch":
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return in_store(TorchStore(address), rank)
    if place.startswith("/"):
        return in_store(Folder(place), rank)
    host, port = place.split(":")
    return over_tcp((host, int(port)), rank)


main()
