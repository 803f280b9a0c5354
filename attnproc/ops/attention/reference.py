"""Attention in plain PyTorch, one tile of scores at a time: the specification of every kernel, and the fallback.

    P = softmax(Q Kᵀ · scale + mask)        O = dropout(P) V

    dV = dropout(P)ᵀ dO                     dS = P ∘ (dropout(dO Vᵀ) - rowsum(dO ∘ O))
    dQ = dS K · scale                       dK = dSᵀ Q · scale                  d mask = dS

The backward pass rebuilds P from two statistics a query: P = exp2((score - stats[0]) · unit · log2(e) - stats[1]).
One LSE would not do, since a large maximum swallows the sum. A query that sees no key has (0, +inf).

Everything is viewed as [batch, kv head, head in its group, tokens, dim], so grouped heads and masks are plain
broadcasting, and their gradients are plain `sum_to_size`. An m_block indexes a tile of queries, and an n_block one
of keys.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attnproc.ops.attention import dropout
from attnproc.ops.attention.arguments import Options
from attnproc.runtime.isolation import is_checking
from attnproc_kernels.attention.problem import LOG2_E, Dropout, score_unit

# (tile_m, tile_n, elements) at most. A GPU wants few, large launches. On a CPU the elements are per thread:
# a thread that has a head to itself keeps its scores in its own cache from one operation to the next.
CPU_TILE = (1024, 256, 1 << 18)
GPU_TILE = (4096, 4096, 1 << 24)
# The most elements in the float32 sum of dK, or of dV: one head of 131,072 keys at dim 128. The keys beyond it have
# their P recomputed twice, which makes seven products in place of five.
KEY_SUM = 1 << 24

Index = tuple[slice, ...]
_ALL = slice(None)


@torch.no_grad()
def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, options: Options
) -> tuple[Tensor, Tensor | None]:
    """The output, and the row statistics if `options.training`."""
    tiles = _Tiles(q, k, v, mask, seed, options)
    batch, queries, heads, _ = q.shape
    out = q.new_empty(batch, queries, heads, v.shape[3])
    stats = q.new_empty(2, batch, heads, queries, dtype=tiles.dtype) if options.training else None
    # The no-max softmax reads its own results, which would make the host wait for any other device.
    is_unmasked_inference = mask is None and not (options.causal or options.dropout_p or options.training)
    no_max = _NoMaxSoftmax(tiles, k, v) if q.is_cpu and is_unmasked_inference else None

    with without_autocast(q):
        for group, part in itertools.product(tiles.groups(), tiles.parts()):
            m_block = group + part
            q_tile = tiles.load(q, m_block)
            if no_max and no_max.attend(q_tile, m_block, out):
                continue
            no_max = None  # The rest of the call goes without it, so that sharp scores waste one m_block at most.
            acc_o, row_max, row_sum = _online_softmax(tiles, q_tile, k, v, m_block)
            sees_no_key = row_sum == 0
            tiles.view(out)[m_block] = acc_o.div_(row_sum.masked_fill_(sees_no_key, math.inf))
            if stats is not None:
                tiles.split_heads(stats[0, ..., None])[m_block] = row_max.masked_fill_(sees_no_key, 0)
                tiles.split_heads(stats[1, ..., None])[m_block] = row_sum.log2_()
    return out, stats


class _NoMaxSoftmax:
    """A softmax with no maximum: two passes over the scores, where the online softmax takes five.

    A softmax subtracts its maximum only to stay in range, and the finished sums show whether it stayed there anyway.
    Threads wait for each other after every operation, so keys are loaded a span at a time, and not for every tile.
    """

    def __init__(self, tiles: "_Tiles", k: Tensor, v: Tensor) -> None:
        self.tiles, self.k, self.v = tiles, k, v
        # A span of K or V takes no more room than a tile's scores.
        self.spans = tiles.spans(max(k.shape[3], v.shape[3]), tiles.elements)
        self._place: Index = ()
        self._loaded: list[tuple[Tensor, Tensor]] = []

    def attend(self, q_tile: Tensor, m_block: Index, out: Tensor) -> bool:
        """Write this m_block of `out`, and say whether its sums stayed in range."""
        tiles = self.tiles
        queries = (q_tile * (tiles.scale * LOG2_E)).flatten(2, 3).flatten(0, 1)  # Heads that share keys are more rows.
        acc_o, row_sum = (queries.new_zeros(*queries.shape[:2], width) for width in (self.v.shape[3], 1))
        for span in self.spans:
            for k_tile, v_tile in self._load((*m_block[:2], _ALL, span)):
                p = torch.bmm(queries, k_tile.mT, out=tiles.scratch(*queries.shape[:2], k_tile.shape[1])).exp2_()
                row_sum += p.sum(-1, keepdim=True)
                acc_o.baddbmm_(p, v_tile)
        acc_o, row_sum = (x.view(*q_tile.shape[:-1], x.shape[-1]) for x in (acc_o, row_sum))
        torch.div(acc_o, row_sum, out=tiles.view(out)[m_block])
        # Half the exponent range must be left below every sum, so that whatever underflowed was too small to count.
        floor = torch.finfo(tiles.dtype).tiny ** 0.5
        return all(floor < end.item() < math.inf for x in (acc_o, row_sum) if x.numel() for end in x.abs_().aminmax())

    def _load(self, place: Index) -> list[tuple[Tensor, Tensor]]:
        """The tiles of K and V in a span. If it is the only span, all the queries of a group share one load."""
        if place != self._place:
            spans = (self.tiles.load(tensor, place).flatten(0, 2) for tensor in (self.k, self.v))
            k_tiles, v_tiles = (span.split(self.tiles.steps[4], 1) for span in spans)
            self._place, self._loaded = place, list(zip(k_tiles, v_tiles, strict=True))
        return self._loaded


def _online_softmax(
    tiles: "_Tiles", q_tile: Tensor, k: Tensor, v: Tensor, m_block: Index
) -> tuple[Tensor, Tensor, Tensor]:
    """(acc_o, row_max, row_sum) of one m_block, over all the keys that it sees."""
    # The maximum starts finite, so that a tile with every key masked gives exp2(-inf) and not NaN.
    row_max = q_tile.new_full((*q_tile.shape[:-1], 1), torch.finfo(tiles.dtype).min)
    acc_o, row_sum = q_tile.new_zeros(*q_tile.shape[:-1], v.shape[-1]), torch.zeros_like(row_max)
    for n_block in tiles.n_blocks(m_block):
        scores = tiles.scores(q_tile, tiles.load_keys(k, m_block, n_block), m_block, n_block)
        old_max, row_max = row_max, torch.maximum(row_max, scores.amax(-1, keepdim=True))
        if n_block.start:
            row_scale = tiles.log2_p(old_max, row_max).exp2_()
            row_sum *= row_scale
            acc_o *= row_scale
        p = tiles.log2_p(scores, row_max).exp2_()
        row_sum += p.sum(-1, keepdim=True)
        acc_o += tiles.dropout(p, m_block, n_block) @ tiles.load_keys(v, m_block, n_block)
    return acc_o, row_max, row_sum


@torch.no_grad()
def backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    stats: Tensor,
    seed: Tensor | None,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of q, k and v, and of the mask if `options.mask_grad`."""
    tiles = _Tiles(q, k, v, mask, seed, options)
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    d_mask = mask.new_zeros(mask.shape, dtype=tiles.dtype) if mask is not None and options.mask_grad else None
    row_ref, log_sum = (tiles.split_heads(statistic[..., None]) for statistic in stats)

    def mainloop(group: Index, span: slice) -> None:
        """dK and dV of one span of keys. The first span's loop goes on through all keys, for dQ and the mask."""
        first, owned = span.start == 0, (*group, _ALL, span)
        acc_dk, acc_dv = (t.new_zeros(tiles.view(t)[owned].shape, dtype=tiles.dtype) for t in (k, v))
        for part in tiles.parts():
            m_block = group + part
            q_tile, d_out_tile = tiles.load(q, m_block), tiles.load(d_out, m_block)
            delta = (d_out_tile * tiles.load(out, m_block)).sum(-1, keepdim=True)
            acc_dq = torch.zeros_like(q_tile)

            for n_block in tiles.n_blocks(m_block, _ALL if first else span):
                k_tile, v_tile = tiles.load_keys(k, m_block, n_block), tiles.load_keys(v, m_block, n_block)
                scores = tiles.scores(q_tile, k_tile, m_block, n_block)
                p = tiles.log2_p(scores, row_ref[m_block]).sub_(log_sum[m_block]).exp2_()
                dp = tiles.dropout(d_out_tile @ v_tile.mT, m_block, n_block)
                ds = dp.sub_(delta).mul_(p)
                if first:
                    acc_dq += ds @ k_tile
                    if d_mask is not None:
                        _accumulate(tiles.view_mask(d_mask, m_block, n_block), ds)
                if n_block.start < span.stop:
                    within = slice(n_block.start - span.start, n_block.stop - span.start)
                    _accumulate(acc_dk[..., within, :], ds.mT @ q_tile)
                    _accumulate(acc_dv[..., within, :], tiles.dropout(p, m_block, n_block).mT @ d_out_tile)

            if first:
                tiles.view(dq)[m_block] = acc_dq.mul_(options.scale)
        tiles.view(dk)[owned] = acc_dk.mul_(options.scale)
        tiles.view(dv)[owned] = acc_dv

    with without_autocast(q):
        for group, span in itertools.product(tiles.groups(), tiles.spans(max(k.shape[3], v.shape[3]), KEY_SUM)):
            mainloop(group, span)
    return dq, dk, dv, None if mask is None or d_mask is None else d_mask.to(mask.dtype)


class _Tiles:
    """How one call is cut into tiles, and the mathematics of a tile that both passes share."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, seed: Tensor | None, options: Options
    ) -> None:
        self.mask, self.seed = mask, seed
        self.causal, self.scale, self.dropout_p = options.causal, options.scale, options.dropout_p
        self.unit = score_unit(options.scale, mask)
        self.scale_log2 = self.unit * LOG2_E
        # A global setting can round a CPU's float32 products to bfloat16. None reaches float64.
        narrowest = torch.float64 if q.is_cpu and is_checking() else torch.float32
        self.device, self.dtype = q.device, torch.promote_types(q.dtype, narrowest)
        batch, queries, heads, _ = q.shape
        _, keys, kv_heads, _ = k.shape
        self.shape = (batch, kv_heads, heads // max(kv_heads, 1), queries, keys)

        tile_m, tile_n, elements = CPU_TILE if q.is_cpu else GPU_TILE
        if q.is_cpu:
            elements *= torch.get_num_threads()
        self.steps = [min(queries, tile_m), min(keys, tile_n)]
        # Short sequences leave room for several heads. Their slices of q, k and v have to fit as well as their scores.
        room = elements // math.prod(max(step, q.shape[3], v.shape[3], 1) for step in self.steps)
        for size in reversed(self.shape[:3]):
            self.steps.insert(0, min(size, room))
            room //= max(size, 1)
        self.elements = math.prod(max(step, 1) for step in self.steps)
        self._buffer = q.new_empty(self.elements, dtype=self.dtype)

    def _cut(self, axis: int, places: range | None = None) -> list[slice]:
        places, step = range(self.shape[axis]) if places is None else places, max(self.steps[axis], 1)
        return [slice(start, min(start + step, places.stop)) for start in places[::step]]

    def groups(self) -> Iterator[Index]:
        """Runs of (samples, kv heads). No two share a key."""
        return itertools.product(self._cut(0), self._cut(1))

    def parts(self) -> Iterator[Index]:
        """Runs of (heads, queries) within a group."""
        return itertools.product(self._cut(2), self._cut(3))

    def spans(self, dim: int, elements: int) -> list[slice]:
        """Whole n_blocks, as many at a time as give a group this many elements. With no keys there is still one."""
        samples, kv_heads, _, _, run = (max(step, 1) for step in self.steps)
        length = run * max(elements // (samples * kv_heads * run * max(dim, 1)), 1)
        return [slice(start, start + length) for start in range(0, max(self.shape[4], 1), length)]

    def n_blocks(self, m_block: Index, span: slice = _ALL) -> list[slice]:
        """The tiles of keys that this m_block may see."""
        visible = min(m_block[3].stop, self.shape[4]) if self.causal else self.shape[4]
        return self._cut(4, range(visible)[span])

    def split_heads(self, tensor: Tensor) -> Tensor:
        """[batch, heads, ...] as [batch, kv heads, heads in a group, ...], with 1 where it broadcasts."""
        _, kv_heads, group, _, _ = self.shape
        return tensor.unflatten(1, (kv_heads, group)) if tensor.shape[1] == kv_heads * group else tensor.unsqueeze(2)

    def view(self, tensor: Tensor) -> Tensor:
        return self.split_heads(tensor.transpose(1, 2))

    def view_mask(self, mask: Tensor, m_block: Index, n_block: slice) -> Tensor:
        mask = self.split_heads(mask)
        return mask[tuple(run if size > 1 else _ALL for run, size in zip((*m_block, n_block), mask.shape, strict=True))]

    def load(self, tensor: Tensor, index: Index) -> Tensor:
        # Contiguous, so that the bits of the result do not depend on the strides of the input.
        return self.view(tensor)[index].to(self.dtype).contiguous()

    def load_keys(self, tensor: Tensor, m_block: Index, n_block: slice) -> Tensor:
        """One n_block of k or v, in this m_block's group."""
        return self.load(tensor, (*m_block[:2], _ALL, n_block))

    def scratch(self, *shape: int) -> Tensor:
        """Room for a tile's scores, the same each time. Fresh memory would cost a CPU its page faults."""
        return self._buffer[: math.prod(shape)].view(shape)

    def scores(self, q_tile: Tensor, k_tile: Tensor, m_block: Index, n_block: slice) -> Tensor:
        """The masked scores, in multiples of `unit`. The next call overwrites them."""
        scores = torch.matmul(q_tile, k_tile.mT, out=self.scratch(*q_tile.shape[:-1], k_tile.shape[-2]))
        if self.unit != self.scale:
            scores *= self.scale
        if self.mask is not None:
            mask = self.view_mask(self.mask, m_block, n_block)
            scores = scores.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else scores.add_(mask)
        if self.causal and n_block.stop - 1 > m_block[3].start:
            scores.masked_fill_(self._range(n_block) > self._range(m_block[3])[:, None], -math.inf)
        return scores

    def log2_p(self, scores: Tensor, row_ref: Tensor) -> Tensor:
        """(scores - row_ref) · scale_log2, in place. Subtracting first keeps `finfo.min` from overflowing."""
        return scores.sub_(row_ref).mul_(self.scale_log2)

    def dropout(self, tile: Tensor, m_block: Index, n_block: slice) -> Tensor:
        """Dropout in place, as a function of the seed and the position alone, so that both passes drop alike."""
        if self.seed is None or self.dropout_p == 0:
            return tile
        row = torch.zeros_like(self.seed)
        for size, run in zip(self.shape[:4], m_block, strict=True):
            row = row[..., None] * size + self._range(run)
        kept = dropout.is_kept(self.seed, row, self._range(n_block), self.shape[3], self.dropout_p)
        return tile.masked_fill_(~kept, 0).mul_(Dropout.of(self.dropout_p).scale)

    def _range(self, run: slice) -> Tensor:
        return torch.arange(run.start, run.stop, device=self.device)


def without_autocast(q: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if q.is_meta else q.device.type, enabled=False)


def _accumulate(acc: Tensor, term: Tensor) -> None:
    acc += term.sum_to_size(acc.shape)
