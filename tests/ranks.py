"""Two processes on the CPU that talk over gloo."""

import datetime
import os
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

RANKS = 2


def on_two_ranks(work, folder):
    """What `work(rank)` returns on each."""
    if sys.platform == "win32":
        pytest.skip("the loopback interface has no fixed name on Windows")
    torch.multiprocessing.spawn(_rank, (work, folder), nprocs=RANKS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@contextmanager
def cpu_as_accelerator():
    """Diffusers and cache-dit take for granted that there is an accelerator."""
    with (
        mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")),
        mock.patch.object(torch.accelerator, "device_count", lambda: 1),
    ):
        yield


def _rank(rank, work, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store, timeout = (folder / "store").as_uri(), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS, timeout=timeout)
    torch.save(work(rank), folder / f"{rank}.pt")
    dist.destroy_process_group()
