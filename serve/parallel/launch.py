"""Brings the ranks together: by starting workers on this machine, or by joining those of torchrun."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta

import torch
import torch.distributed as dist

from fp8_format.errors import Fp8KitError

from ..settings import Settings
from .ranks import RankError, Ranks
from .watchdog import stall_seconds

_START = timedelta(minutes=10)


def start_workers(settings: Settings, module: str) -> Ranks:
    """Each runs `module`, which reads the arguments of `join_leader` from its stdin."""
    size = settings.tensor_parallel_size
    if dist.is_initialized():
        raise Fp8KitError(
            "this process already has a torch.distributed group: close the other tensor-parallel model first"
        )
    gpu = _gpu(settings, 0, size)
    stall_seconds()  # refuses a bad value before any worker does
    restore_interfaces = _stay_on_loopback()
    listener = socket.create_server(("127.0.0.1", 0))  # left to itself, the store would listen on every interface
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, size, True, _START, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    # A worker imports what this process does, whatever lies in the working folder.
    command = [sys.executable, "-P", "-m", module]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    workers: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(1, size):
            # In its own process group, a worker leaves Ctrl-C to the leader. It exits when its stdin closes.
            workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=env, start_new_session=True, bufsize=0))
            assert workers[-1].stdin is not None
            workers[-1].stdin.write(json.dumps([rank, port, asdict(settings)]).encode() + b"\n")
        deadline = time.monotonic() + _START.total_seconds()
        while store.add("arrived", 0) < size - 1:
            if any(worker.poll() is not None for worker in workers) or time.monotonic() > deadline:
                raise RankError("a worker exited or stalled while it was starting")
            time.sleep(0.05)
        return Ranks(store, 0, size, size, gpu, workers, on_close=restore_interfaces)
    except BaseException:
        restore_interfaces()
        for worker in workers:
            worker.kill()
            worker.wait()
        raise


def join_leader(settings: Settings, rank: int, port: int) -> Ranks:
    size = settings.tensor_parallel_size
    store = dist.TCPStore("127.0.0.1", port, size, False, _START)
    gpu = _gpu(settings, rank, size)
    store.add("arrived", 1)
    return Ranks(store, rank, size, size, gpu)


def join_torchrun(settings: Settings) -> Ranks:
    local_size = int(os.environ["LOCAL_WORLD_SIZE"])
    gpu = _gpu(settings, int(os.environ["LOCAL_RANK"]), local_size)
    if local_size == settings.tensor_parallel_size:
        _stay_on_loopback()
    store, rank, size = next(dist.rendezvous("env://", timeout=_START))
    # torchrun's store outlives a restart.
    attempt = dist.PrefixStore(f"fp8kit {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    return Ranks(attempt, rank, size, local_size, gpu)


def _gpu(settings: Settings, local_rank: int, local_size: int) -> int | None:
    if settings.backend == "cpu" or not torch.cuda.is_available():
        return None
    if local_size > torch.cuda.device_count():
        raise Fp8KitError(
            f"{local_size} ranks on this machine need as many GPUs, and it has {torch.cuda.device_count()}"
        )
    return local_rank


def _stay_on_loopback() -> Callable[[], None]:
    """The backends take their interface only from the environment. Returns what undoes the change."""
    name = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    before = {key: os.environ.get(key) for key in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    os.environ.update(dict.fromkeys(before, name))

    def restore() -> None:
        for key, value in before.items():
            os.environ.pop(key, None)
            if value is not None:
                os.environ[key] = value

    return restore
