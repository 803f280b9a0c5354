"""Search the mma kernels' tiles on this card, and print its table for `attention/mma/tuning.py`.

    python -m benchmarks.search_tiles FILE

A GeForce card, or ATTNPROC_AS_CARD=rtx3090, gives the table for float16 accumulation.
FILE gets every candidate's time. Most of the work is compiling some hundreds of kernels, on all cores.
"""

import argparse
import itertools
import json
import multiprocessing
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch
import triton
from tqdm import tqdm
from triton.testing import do_bench_cudagraph

from attnproc.cli.common import hardware, versions
from attnproc.cli.shapes import Shape, relative_error
from attnproc.ops.attention import reference
from attnproc.ops.attention.arguments import Options
from attnproc_kernels.attention.common.binder import Binder
from attnproc_kernels.attention.mma import passes, pieces, tuning
from attnproc_kernels.attention.mma.tuning import Accumulation, Kernel, Tiles
from attnproc_kernels.attention.problem import Problem
from attnproc_kernels.runtime import cards, cuda_driver
from attnproc_kernels.runtime.launch import MOST_LOCAL_MEMORY, Card

GPU = torch.device("cuda", 0)
# The commonest head dim of each width.
DIMS = (40, 64, 80, 128, 160, 256)
# Of a thread's 255, those that tiles may take. Addresses and operands on their way need the rest.
TILE_REGISTERS = 226


class Entry(NamedTuple):
    """One place in the table."""

    kernel: Kernel
    problem: Problem
    accumulation: Accumulation = "float32"

    @property
    def shape(self) -> Shape:
        sizes = (2, 20, 1024, 77) if self.problem.few_keys else (2, 16, 4096, 4096)
        return Shape(*sizes, self.problem.dim)


class Trial(NamedTuple):
    tiles: Tiles
    shared_memory: int
    spilled_bytes: int
    microseconds: float


def entries(architecture: int, accumulation: Accumulation) -> Iterator[Entry]:
    """The first problem of each purpose and width."""
    dtypes, seen = (torch.float16, torch.bfloat16)[: 1 if architecture == 75 else 2], set()
    lengths = (False, True) if accumulation == "float32" else (False,)
    for few_keys, kernel, dtype, dim in itertools.product(lengths, get_args(Kernel), dtypes, DIMS):
        entry = Entry(kernel, Problem(dtype, dim, dim, few_keys=few_keys, training=kernel != "forward"), accumulation)
        place, is_used = (tuning.purpose(*entry), dim), tuning.accumulation_in(*entry) == accumulation
        if is_used and dim <= tuning.widest(kernel, architecture, accumulation) and place not in seen:
            seen.add(place)
            yield entry


def candidates(entry: Entry, card: Any) -> Iterator[Tiles]:
    """Each shape of tile that may fit, with as much as may fit in registers, and with one piece less."""
    if entry.accumulation == "float16":
        yield from _float16_candidates(entry, card)
        return
    if entry.kernel == "dq":
        yield from _dq_candidates(entry, card)
        return
    few_keys, forward = entry.problem.few_keys, entry.kernel == "forward"
    # 32 rows a warp halve the reads of shared memory. 16 win only where registers or work are short.
    roomy = not few_keys and forward and entry.problem.dim <= 80
    blocks = [(128, 4), *[(64, 4)] * (not roomy), *[(128, 8)] * (not roomy and not few_keys and not forward)]
    steps = [*[(16, 16)] * (not roomy), (32, 16), (32, 32), *[(64, 16)] * (not few_keys)]
    steps += [(64, 32), (64, 64)] * (forward and not few_keys)
    for (held, warps), (streamed, subtile) in itertools.product(blocks, steps):
        every = (Tiles(held, streamed, subtile, warps, resident) for resident in range(len(_held_widths(entry)) + 1))
        fitting = [tiles for tiles in every if _may_fit(entry, tiles, card)]
        yield from fitting[-1:] if few_keys or (forward and held == 64) else fitting[-2:]


def _dq_candidates(entry: Entry, card: Any) -> Iterator[Tiles]:
    """It holds nothing and is bound by memory, so what counts is how many bytes are on their way."""
    depths = (1,) if card.target.arch == 75 else (3, 4)
    for (held, warps), streamed, stages in itertools.product([(128, 4), (128, 8), (64, 4)], (32, 64), depths):
        if held * entry.problem.dim <= 128 * 32 * warps:
            yield Tiles(held, streamed, 16, warps, 0, stages)


def _float16_candidates(entry: Entry, card: Any) -> Iterator[Tiles]:
    """Wide subtiles share a weight among more products. Each shape gets the deepest stream that leaves eight warps."""
    widths, channels = _held_widths(entry), sum(pieces.widths(entry.problem.dim))
    takes_turns = entry.kernel == "backward" and entry.problem.dtype == torch.bfloat16
    sums, scores, step, most_stages = {  # in 32-bit words for each token that is held, or that streams
        "forward": (channels, 1, channels, 2),
        "backward": (2 * channels, 3, channels * (1 + takes_turns), 1 if takes_turns else 2),
        "dq": (channels, 1, channels // 2, 4),
    }[entry.kernel]
    residents = {0} if entry.kernel == "dq" else {0, len(pieces.widths(entry.problem.dim))}
    blocks = [(64, 4), *[(128, 4)] * (entry.kernel != "backward"), *[(128, 8)] * (entry.kernel != "forward")]
    for (held, warps), resident in itertools.product(blocks, sorted(residents)):
        if entry.kernel == "forward" and held == 64 and not resident:
            continue
        in_registers, in_memory = (sum(some) // 2 for some in (widths[:resident], widths[resident:]))
        room = (card.shared_memory + 1024) * warps // 8 - 1024 - 4 * held * in_memory * (entry.kernel != "dq")
        fitting = []
        for streamed in (16, 32, 64):
            a_stage = 4 * streamed * (step + {"forward": 0, "backward": 4, "dq": held // 2}[entry.kernel])
            stages = min(room // a_stage, most_stages)
            if stages > 0 and held * (sums + scores * streamed + in_registers) <= TILE_REGISTERS * 32 * warps:
                fitting.append(Tiles(held, streamed, streamed, warps, resident, stages))
        yield from fitting[-2:]


def _held_widths(entry: Entry) -> tuple[int, ...]:
    return pieces.widths(entry.problem.dim) * (1 if entry.kernel == "forward" else 2)


def _may_fit(entry: Entry, tiles: Tiles, card: Any) -> bool:
    held, channels = _held_widths(entry), sum(pieces.widths(entry.problem.dim))
    sums = channels * (1 if entry.kernel == "forward" else 2)
    scores = tiles.streamed if entry.kernel == "forward" else 2 * tiles.subtile
    # In 32-bit words. One step's two tensors are `step` of them.
    registers, step = tiles.held * (sums + scores + sum(held[: tiles.resident]) // 2), tiles.streamed * channels
    shared = tiles.held * sum(held[tiles.resident :]) // 2 + step
    registers, shared = (registers + step, shared) if card.target.arch == 75 else (registers, shared + step)
    return registers <= TILE_REGISTERS * 32 * tiles.warps and 4 * shared + 2048 <= card.shared_memory


def spilled_bytes(compiled: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"]
        usage = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    (stack,) = re.findall(r"STACK:(\d+)", usage)
    return int(stack)


def build(job: tuple[Entry, Tiles, Any, bool]) -> tuple[int, int]:
    """Fill Triton's cache and, for an emulated card, the driver's. Gives the shared memory and the spills."""
    entry, tiles, card, emulated = job
    compiled = passes.variant(entry.kernel, entry.problem, card, entry.accumulation, tiles).compile(card.target)
    if emulated:
        cuda_driver.load(compiled, GPU.index)
    return compiled.metadata.shared, spilled_bytes(compiled)


def measure(entry: Entry, built: dict[Tiles, tuple[int, int]], card: Card) -> Iterator[Trial]:
    q, k, v, d_out, _ = entry.shape.draw(GPU, entry.problem.dtype)
    options = Options(causal=False, scale=entry.problem.dim**-0.5, training=True)
    out, stats = reference.forward(q, k, v, None, None, options)
    assert stats is not None
    is_forward, saved = entry.kernel == "forward", (d_out, q, k, v, None, out, stats)
    expected: Sequence[Any] = [out] if is_forward else reference.backward(*saved, None, options)[:3]
    for tiles, (shared_memory, spills) in built.items():
        if shared_memory > card.shared_memory:
            continue
        run: Callable[[], Any]
        if is_forward:
            forward = passes.forward_pass(passes.variant("forward", entry.problem, card, entry.accumulation, tiles))
            run = partial(Binder(entry.problem, forward).bind_forward(q, k, v, None, options.scale), q, k, v, None)
        else:  # The whole pass, with the table's tiles for its other kernel.
            backward = passes.backward(entry.problem, card, entry.accumulation, {entry.kernel: tiles})
            run = partial(Binder(entry.problem, backward, backward).bind_backward(*saved[:5], options.scale), *saved)
        results: Sequence[Any] = run()[: len(expected)]
        torch.cuda.synchronize()  # The timing has a stream of its own.
        milliseconds = do_bench_cudagraph(run, rep=0.3 if entry.problem.few_keys else 2, return_mode="median")
        if not all(relative_error(*pair) < 0.01 for pair in zip(results, expected, strict=True)):
            raise ArithmeticError(f"{entry} is wrong with {tiles}. Please report this.")
        yield Trial(tiles, shared_memory, spills, round(1000 * milliseconds, 2))


def rank(trial: Trial, entry: Entry, card: Card, emulated: bool) -> tuple[bool, bool, float]:
    """A newer card holds more blocks at once, so an emulation could choose tiles that leave the older one idle."""
    blocks = (card.shared_memory + 1024) // (trial.shared_memory + 1024)
    harmless = MOST_LOCAL_MEMORY if entry.accumulation == "float16" else 0  # They may lie in the loop that falls back.
    return trial.spilled_bytes > harmless, emulated and blocks * trial.tiles.warps < 8, trial.microseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, metavar="FILE")
    path = parser.parse_args().file
    architecture = cards.architecture(GPU) if torch.cuda.is_available() else None
    if architecture is None or architecture < 75:
        parser.error("the mma kernels need an NVIDIA card of compute capability 7.5 or later")
    path.touch()  # A path that cannot be written should fail now.

    card, emulated = Card.of(GPU), cards.emulated(GPU) is not None
    accumulation: Accumulation = "float16" if cards.is_geforce(GPU) else "float32"
    plan = {entry: list(candidates(entry, card)) for entry in entries(architecture, accumulation)}
    jobs = [(entry, tiles, card, emulated) for entry in plan for tiles in plan[entry]]
    with multiprocessing.get_context("spawn").Pool() as pool:
        built = iter(list(tqdm(pool.imap(build, jobs), "compiling", len(jobs), disable=None)))

    found: dict[str, dict[int, list[Trial]]] = {}
    for entry in tqdm(plan, "timing", disable=None):
        trials = measure(entry, {tiles: next(built) for tiles in plan[entry]}, card)
        by_width = found.setdefault(tuning.purpose(*entry), {})
        by_width[sum(pieces.widths(entry.problem.dim))] = sorted(trials, key=lambda t: rank(t, entry, card, emulated))

    saved = {"hardware": hardware(GPU), "versions": versions(), "fields": Trial._fields, "trials": found}
    path.write_text(json.dumps(saved) + "\n", encoding="utf-8")
    for purpose, by_width in found.items():
        print(f'    "{purpose}": {{')
        for width, (best, *_) in by_width.items():
            print(f"        {width}: Tiles{tuple(best.tiles)},")
        print("    },")


if __name__ == "__main__":
    main()
