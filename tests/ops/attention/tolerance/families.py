"""The plan's kernels on this device's family. Gluon has no interpreter, so on a CPU PyTorch runs the routes."""

import torch

from attnproc_kernels.attention.common import block_sparse
from attnproc_kernels.attention.problem import LOG2_E
from attnproc_kernels.attention.tolerance.family import FamilyRoutes
from attnproc_kernels.attention.tolerance.kernels import TolerantKernels
from attnproc_kernels.attention.tolerance.routes import EXACT, LISTED, QUANTISED
from attnproc_kernels.runtime.launch import Card


def kernels(problem, device, skips, quantises, rules):
    if device.type == "cpu":
        card, routes = Card.of(device), TorchRoutes([EXACT, *[LISTED] * skips, *[QUANTISED] * quantises])
    else:
        from attnproc_kernels.attention.hopper import passes as hopper
        from attnproc_kernels.attention.mma import passes as mma

        card = Card.of(torch.device("cuda", 0))
        routes = FamilyRoutes(mma.routes(problem, card, skips) if quantises else hopper.routes(problem, card, "m128"))
    return TolerantKernels(problem, card, routes, skips, rules)


class TorchRoutes:
    def __init__(self, routes):
        self.variants = dict.fromkeys(routes)

    def bind(self, route, q, k, v, mask, scale):
        def launch(x):
            for index in (x.routes == route).nonzero()[:, 0].tolist():
                _attend(x, index, route == QUANTISED, mask, scale)

        return launch


def _attend(x, index, quantised, mask, scale):
    batch, head = divmod(index, x.q.shape[2])
    k, v = (y[batch, :, head // (x.q.shape[2] // y.shape[2])].float() for y in (x.k, x.v))
    for tile, q in enumerate(x.q[batch, :, head].float().split(128)):
        if quantised:
            q = q * x.grid[index, 1]
            step = q.abs().amax(1, keepdim=True) / 127
            q = (q / step).round() * step
        keys, rows = torch.arange(len(k)), slice(128 * tile, 128 * tile + len(q))
        if x.lists is not None:
            keys = _listed_keys(x.lists[index, tile])
        scores = q @ k[keys].T
        if mask is not None:
            scores = scores.masked_fill(~mask.expand(len(x.q), 1, 1, -1)[batch, 0], -torch.inf)
        x.out[batch, rows, head] = (scores * scale).softmax(1).where(scores != -torch.inf, 0) @ v[keys]
        if x.stats is not None:
            top = x.stats[0, batch, head, rows] = scores.amax(1)
            x.stats[1, batch, head, rows] = ((scores - top[:, None]) * scale).logsumexp(1) * LOG2_E


def _listed_keys(row):
    assert len(row) == block_sparse.LIST_LENGTH.value
    count, end, span = row[:3].tolist()
    spans = row[3 : 3 + count].long()
    assert spans[0] == (end - 1) // span and (spans.diff() < 0).all()
    keys = (spans[:, None] * span + torch.arange(span)).flatten()
    return keys[keys < end]
