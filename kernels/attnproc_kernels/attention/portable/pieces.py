"""Some tokens of one head, as a tuple of one or two tiles that lie side by side along the channels.

A tile's sides are powers of two. Head dim 160 is therefore held as 128 + 32 channels, where one tile would take 256.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.indexing import load_tokens
from attnproc_kernels.runtime.interpreter import score_dot


@triton.jit
def zeros(TOKENS: tl.constexpr, WIDTHS: tl.constexpr):
    pieces = (tl.full([TOKENS, WIDTHS[0]], 0, tl.float32),)
    if WIDTHS[1]:
        pieces += (tl.full([TOKENS, WIDTHS[1]], 0, tl.float32),)
    return pieces


@triton.jit
def load(head, stride, tokens, length, DIM: tl.constexpr, WIDTHS: tl.constexpr, EDGE: tl.constexpr):
    pieces = (load_tokens(head, stride, tokens, length, DIM, WIDTHS[0], EDGE),)
    if WIDTHS[1]:
        pieces += (load_tokens(head + WIDTHS[0], stride, tokens, length, DIM - WIDTHS[0], WIDTHS[1], EDGE),)
    return pieces


@triton.jit
def store(x, pieces, batch, head, heads, tokens, length, DIM: tl.constexpr):
    """Into a contiguous [batch, length, heads, DIM]."""
    starts = x + (((batch * length + tokens) * heads + head) * DIM)[:, None]
    for i in tl.static_range(len(pieces)):
        channels = i * pieces[0].shape[1] + tl.arange(0, pieces[i].shape[1])[None, :]
        tl.store(starts + channels, pieces[i].to(x.dtype.element_ty), (tokens[:, None] < length) & (channels < DIM))


@triton.jit
def times(pieces, factor):
    return [piece * factor for piece in pieces]


@triton.jit
def dot_all(left, right, PRECISION: tl.constexpr):
    """left @ right^T: every token of one with every token of the other."""
    products = score_dot(left[0], tl.trans(right[0]), input_precision=PRECISION)
    if len(left) > 1:
        products = score_dot(left[1], tl.trans(right[1]), products, input_precision=PRECISION)
    return products


@triton.jit
def dot_each(left, right):
    """rowsum(left * right): each token of one with the same token of the other."""
    products = tl.sum(left[0].to(tl.float32) * right[0].to(tl.float32), 1)
    if len(left) > 1:
        products += tl.sum(left[1].to(tl.float32) * right[1].to(tl.float32), 1)
    return products


@triton.jit
def accumulate(acc, left, pieces, PRECISION: tl.constexpr):
    """acc + left @ pieces"""
    left = left.to(pieces[0].dtype)
    added = (tl.dot(left, pieces[0], acc[0], input_precision=PRECISION),)
    if len(pieces) > 1:
        added += (tl.dot(left, pieces[1], acc[1], input_precision=PRECISION),)
    return added
