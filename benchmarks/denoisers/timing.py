"""Timing each kind of call beside default SDPA.

A first call costs far more than timing it does: our kernel compiles and checks itself, and cuDNN builds a plan for the
shape. So several processes make the first calls at once, each for its share of the kinds. They then time those kinds
one process at a time, on an otherwise idle card.
"""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Hashable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from attnproc.cli.bench.results import both, duration
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.common import as_stock_would, hardware, one_line, synchronize, versions
from attnproc_kernels.attention.problem import FEW_KEYS
from benchmarks import beside_sdpa
from benchmarks.denoisers import kinds
from benchmarks.denoisers.kinds import Calls, Kind

Record = dict[str, Any]

# A call is cut down while it has more work than this, which is a few milliseconds on an H100,
MOST_FLOPS = 2e12
# but keeps enough queries for some 15 waves of tiles, so that an unfilled last wave counts for little.
FEWEST_QUERIES = 2**18
# What compiling a kernel costs, in first calls of a new shape.
COMPILATION = 12


def affordable(kind: Kind) -> Kind:
    """The kind with fewer samples and then fewer heads, if it is huge. Lengths and the grouping of heads stay."""
    group = kind.heads // kind.kv_heads
    while kind.flops > MOST_FLOPS:
        if kind.batch > 1:
            smaller = replace(kind, batch=kind.batch - 1)
        else:
            smaller = replace(kind, heads=kind.heads - group, kv_heads=kind.kv_heads - 1)
        if smaller.batch * smaller.heads * smaller.queries < FEWEST_QUERIES:
            break
        kind = smaller
    return kind


def shares(all_kinds: Iterable[Kind], processes: int) -> list[list[Kind]]:
    """About equal in the time of their first calls. Kinds that are likely to share a kernel stay together."""
    by_kernel: dict[Hashable, list[Kind]] = {}
    for kind in all_kinds:
        mask = kind.mask and (kind.mask.dtype, "h" in kind.mask.varies, "q" in kind.mask.varies)
        kernel = kind.dtype, kind.dim, kind.v_dim, kind.causal, kind.keys <= FEW_KEYS, mask
        by_kernel.setdefault(kernel, []).append(kind)
    pieces = [
        alike[start : start + COMPILATION]
        for alike in by_kernel.values()
        for start in range(0, len(alike), COMPILATION)
    ]
    dealt: list[list[list[Kind]]] = [[] for _ in range(processes)]
    for piece in sorted(pieces, key=len, reverse=True):
        min(dealt, key=lambda share: sum(COMPILATION + len(each) for each in share)).append(piece)
    return [[kind for piece in share for kind in piece] for share in dealt if share]


def warm_up(share: list[Kind], device: torch.device) -> None:
    torch.set_num_threads(1)
    # The reference's kernels take a process a moment to load, too.
    small = Kind(1, 1, 1, 64, 64, 8, 8).draw(device)
    beside_sdpa.exact_rows(small, beside_sdpa.sampled_queries(small), backward=False, causal=True)
    for kind in share:
        # Memory can run out here only because others are at work. `measure` tries again, and reports what fails.
        with contextlib.suppress(Exception), as_stock_would(device):
            _call_both(affordable(kind), device)
        torch.cuda.empty_cache()


def _call_both(kind: Kind, device: torch.device) -> None:
    inputs = kind.draw(device)
    for attend in reversed(beside_sdpa.sides(inputs, kind.causal)):
        attend(*inputs[:3])
    synchronize(device)


def measure(kind: Kind, watch: Stopwatch) -> Record:
    timed = affordable(kind)
    record: Record = {"timed_as": {"batch": timed.batch, "heads": timed.heads}} if timed != kind else {}
    try:
        with as_stock_would(watch.device):
            record |= beside_sdpa.compare(timed.draw(watch.device), watch, causal=kind.causal) | {"flops": timed.flops}
    except Exception as error:
        record["failed"] = one_line(error)
    # After a bad memory access both of these raise, and the caller replaces this process.
    synchronize(watch.device)
    torch.cuda.empty_cache()
    return record


def time_all(calls: Calls, watch: Stopwatch, processes: int, path: Path) -> int:
    start = time.perf_counter()
    header = {"hardware": hardware(watch.device), "versions": versions(), "seconds": watch.seconds}
    records: dict[Kind, Record] = {}

    def save() -> None:
        done = [kind for kind in calls if kind in records]
        kinds.write(path, header, [{"kind": kind.as_json(), "models": calls[kind]} | records[kind] for kind in done])

    save()  # A path that cannot be written should fail now.
    dealt = shares(calls, processes)
    with contextlib.ExitStack() as stack:

        def new_process() -> ProcessPoolExecutor:
            return stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))

        workers = [new_process() for _ in dealt]
        first_calls = [each.submit(warm_up, share, watch.device) for each, share in zip(workers, dealt, strict=True)]
        # One that has crashed is replaced now, or the first kind of its share would get the blame.
        workers = [new_process() if done.exception() else each for each, done in zip(workers, first_calls, strict=True)]
        print(f"First calls took {time.perf_counter() - start:.0f} s. Pairs read theirs / ours.", flush=True)
        for worker, share in zip(workers, dealt, strict=True):
            for kind in share:
                try:
                    records[kind] = worker.submit(measure, kind, watch).result()
                except RuntimeError as error:  # The process died, or its GPU accepts no more work from it.
                    records[kind] = {"failed": one_line(error)}
                    worker = new_process()
                save()
                print(_row(kind, calls[kind], records[kind]), flush=True)
        for worker in workers:
            worker.shutdown(wait=False)  # So that they all end at once.
    failed = sum("failed" in record for record in records.values())
    slower = sum(record.get("speedup", 1) < 1 for record in records.values())
    print(f"{len(records)} kinds in {time.perf_counter() - start:.0f} s: {slower} slower than SDPA, {failed} failed.")
    return int(failed > 0)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _row(kind: Kind, models: dict[str, int], record: Record) -> str:
    first, *others = models
    label = f"{kind} ({first}{f' and {len(others)} more' if others else ''})"
    if "failed" in record:
        return f"failed: {record['failed']}: {label}"
    return f"{record['speedup']:5.2f}x {both(record, 'seconds', duration):>19} {record['backends'][0]:7} {label}"
