"""The Hopper kernels' tiles. Nothing here needs Gluon, so the choice can be made before anything of it is imported."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from attnproc_kernels.attention.problem import SM90_MULTIPROCESSORS, WORKSPACE, Problem

Tiling = Literal["m128", "m192", "short_kv"]
"""Of the forward pass: 128 or 192 queries a tile, or 128 with 64 keys a step, for a main loop of a few steps."""

# Up to here the votes around a fixed-max softmax cost more than it saves.
_SHORT_KV_KEYS = 256
# Up to here a call can be over before the pipeline has paid for its start, and padding keys to 128 wastes much.
_SMALL_CALL_KEYS = 320
# To pass a turn on takes about 3 microseconds, in which memory moves so much.
_BYTES_A_TURN = 9_000_000
_MOST_CHAINS = 8
# Half of the L2 cache, since each half of the card keeps its own copy of what it reads.
_CACHED_BYTES = 25_000_000


class Tiles(NamedTuple):
    """The fields of `tile.Config` that are a matter of speed."""

    consumers: int
    tile_n: int
    stages: int
    held_stages: int
    sum_by_product: bool = False
    out_by_q: bool = False
    v_tail: int = 0
    in_place: bool = False


def count_tiles(shape: torch.Size, tile_m: int) -> int:
    batch, tokens, heads, _ = shape
    return batch * heads * math.ceil(tokens / tile_m)


def choose_tiling(problem: Problem, q_shape: torch.Size, keys: int) -> Tiling:
    if problem.biased:  # Online either way, so that short_kv gains only by padding less.
        return "short_kv" if keys <= _SMALL_CALL_KEYS and -keys % 128 >= 64 else "m128"
    # A causal tile sees half of the keys on average. Beside a backward pass, the smaller kernel also starts sooner.
    if keys <= _SHORT_KV_KEYS * (2 if problem.causal and problem.training else 1):
        return "short_kv"
    if problem.mask_dtype is not None or problem.causal or problem.dropout or max(widths(problem)) > 128:
        return "m128"
    waves = {tile_m: math.ceil(count_tiles(q_shape, tile_m) / SM90_MULTIPROCESSORS) for tile_m in (128, 192)}
    # A wave of m192 does 1.5 times the work in less than 1.5 times the time, since a third consumer covers the others'
    # waits. They wait longest behind a padded head dim.
    return "m192" if waves[192] * (1.25 if problem.dim % 64 else 1.4) < waves[128] else "m128"


def tilings_from(tiling: Tiling) -> tuple[Tiling, ...]:
    """That one, and those after it. Each leaves a consumer more registers to spare than the one before."""
    tilings: tuple[Tiling, ...] = ("m192", "m128", "short_kv")
    return tilings[tilings.index(tiling) :]


def loses_to_portable(problem: Problem, q_shape: torch.Size, keys: int) -> str | None:
    """Where the portable kernels are faster, in words. Their programs are smaller, and start sooner."""
    width = max(widths(problem))
    waves = count_tiles(q_shape, 128) / SM90_MULTIPROCESSORS
    is_small = (keys <= _SMALL_CALL_KEYS and waves * width <= 256) or (width > 128 and waves < 0.5)
    if is_small:
        return "in a small call"
    if problem.few_keys and (q_shape[1] <= 128 or (keys <= 32 and width == 64)):
        return "over so few tokens"
    if problem.mask_by_head and problem.mask_vector > 1:
        return "under a mask for each head and query, which it would have to copy"
    return None


def backward_refusals(problem: Problem, q_shape: torch.Size) -> Iterator[str]:
    """Where the backward kernel serves less than the forward one."""
    if problem.wide:
        yield "needs a head dim of at most 128"
    if problem.mask_grad:
        yield "gives the mask no gradient"
    if problem.few_keys and q_shape[1] <= 128:
        yield "would mostly compute padding over so few tokens"
    # Each query has its sums and four terms, and so has each that pads a head to whole strips.
    padded = count_tiles(q_shape, 128) * 128 * (problem.dim + 4)
    if 4 * (padded - math.prod(q_shape)) > WORKSPACE // 2:
        yield "would take too much memory for so many heads"


def widths(problem: Problem) -> tuple[int, int]:
    """Of q and of v. The copy engine fills with zeros what lies past the head dim."""
    if max(problem.dim, problem.v_dim) > 128:
        return 256, 256
    return 64 if problem.dim <= 64 else 128, 64 if problem.v_dim <= 64 else 128


BACKWARD_TILES = Tiles(consumers=2, tile_n=128, stages=3, held_stages=1)


def backward_tile_m(width: int) -> int:
    """The most queries whose S and dP fit the registers beside dK and dV."""
    return 128 if width == 64 else 64


def interleaved_heads(problem: Problem, kv_heads: int, queries: int, keys: int) -> int:
    """With more, fewer running tiles queue for the same `queries`, which are those of one key head.

    With fewer, their Q, dO and sums of dQ stay in the L2 cache. That counts for more in a long call, which is bound by
    power and queues only at its start. But tiles that skip queries keep catching up with each other.
    """
    cached = _CACHED_BYTES // (queries * (6 * problem.dim + 2 * problem.v_dim))
    fewest = 24 if keys <= 8192 else 12 if problem.causal or problem.mask_by_query else 2
    return math.ceil(kv_heads / math.ceil(kv_heads / max(cached, fewest)))


def count_chains(keys: int, queues: int, dq_bytes: int) -> int:
    """Each chain shortens the queues of the running tiles, and is one more dQ to write and read."""
    waiting = min(math.ceil(keys / 128), math.ceil(SM90_MULTIPROCESSORS / queues))
    fitting = range(1, min(waiting, 1 + WORKSPACE // 4 // dq_bytes, _MOST_CHAINS) + 1)
    return min(fitting, key=lambda chains: math.ceil(waiting / chains) * _BYTES_A_TURN + 2 * chains * dq_bytes)


def is_always_online(problem: Problem, tiling: Tiling) -> bool:
    """Whether no other softmax is tried.

    Biases are most often -10,000, or another number for -inf that no fixed maximum would survive. A fixed maximum also
    needs the sum of P as the tensor cores see it. Under dropout they see only a part, and a wide causal head has no
    room for them to add it up.
    """
    return problem.biased or problem.dropout or (problem.causal and problem.wide) or tiling == "short_kv"


def forward_tiles(problem: Problem, tiling: Tiling) -> Tiles:
    width = max(widths(problem))
    narrow = width == 64
    v_tail = _v_tail(problem)
    if width == 256:
        return Tiles(consumers=2, tile_n=64, stages=2, held_stages=1, out_by_q=True, v_tail=v_tail, in_place=not v_tail)
    if tiling == "short_kv":  # A third consumer gains nothing in so few steps.
        return Tiles(consumers=2, tile_n=64, stages=4, held_stages=2, v_tail=v_tail)
    if tiling == "m128" or problem.mask_dtype is not None or problem.causal:
        # Summing on the tensor cores pays only where they wait for the softmax, which float16 makes longer. But it also
        # keeps the neighbours of a sink, which language models have in most heads.
        keeps_neighbours = problem.causal and not is_always_online(problem, tiling)
        by_product = keeps_neighbours or (narrow and problem.dtype == torch.float16)
        if narrow:
            return Tiles(consumers=2, tile_n=128, stages=4, held_stages=2, sum_by_product=by_product)
        # These gain nothing from leaving v's padding out.
        return Tiles(consumers=2, tile_n=128, stages=2, held_stages=2, sum_by_product=by_product, in_place=True)
    if narrow:
        return Tiles(consumers=3, tile_n=128, stages=4, held_stages=2, sum_by_product=True, in_place=True)
    # Three consumers have no registers for more keys beside a wide head.
    return Tiles(consumers=3, tile_n=64, stages=4, held_stages=1, v_tail=v_tail, in_place=not v_tail)


def _v_tail(problem: Problem) -> int:
    """The channels of v past half its tile, rounded up to a power of two. 0 if that would be the whole second half."""
    half = widths(problem)[1] // 2
    if half == 32:  # The softmax bounds so narrow a head.
        return 0
    return next((tail for tail in (8, 16, 32, 64) if problem.v_dim <= half + tail < 2 * half), 0)
