"""Which weights dropout keeps: a function of a call's seed and of a weight's place, and the same on every backend.

Each query of each head has an odd 32-bit word, and so has each key. A weight is kept if their product, which wraps,
exceeds a threshold. That is one multiplication a score, where Philox would take longer than the softmax.

Each block of 16 tokens hashes its counter with the seed, and its tokens are successive steps of a Lehmer generator from
there. A thread of a kernel holds four tokens of a block, and so makes a quarter of the hashes.
"""

import torch
from torch import Tensor

from attnproc_kernels.attention.problem import GENERATOR, Dropout


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator, and on the device, so that checkpointing and CUDA graphs treat it as any dropout."""
    return torch.randint(2**62, (), device=device)


def is_kept(seed: Tensor, rows: Tensor, keys: Tensor, queries: int, dropout_p: float) -> Tensor:
    """[*rows.shape, keys]. Rows are numbered through [batch, heads, queries]."""
    query = rows % max(queries, 1)
    of_rows = _words(seed, rows - query + (query >> GENERATOR.block_bits), query, GENERATOR.query_step)
    of_keys = _words(seed, ~(keys >> GENERATOR.block_bits), keys, GENERATOR.key_step)
    return of_rows[..., None] * of_keys > Dropout.of(dropout_p).threshold


def _words(seed: Tensor, counters: Tensor, tokens: Tensor, step: int) -> Tensor:
    first, second = GENERATOR.mixers
    words = _mix(_mix((counters + seed).int(), first) ^ (seed >> 32).int(), second) | 1
    for bit in range(GENERATOR.block_bits):
        words = torch.where(tokens >> bit & 1 != 0, (words.long() * pow(step, 1 << bit, 2**32)).int(), words)
    return words


def _mix(x: Tensor, multiplier: int) -> Tensor:
    x = x * multiplier
    return x ^ (x >> 16 & 0xFFFF)
