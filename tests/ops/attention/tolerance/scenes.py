"""Inputs with a video's structure, and the traps that are planted in them."""

import math

import torch

SIDE = 16
QUICK = {"probes": 64, "draws": 32, "moment_samples": 256, "kmeans_samples": 1024}
"""Smaller samples, as `Rules` for short inputs."""


def scene(tokens, heads=1, dim=64, seed=0, batch=1):
    """Frames of a pan. A query finds its neighbours and its match in every other frame. Float32 [q, k, v]."""
    random = torch.Generator().manual_seed(seed)
    index = torch.arange(tokens)
    place = torch.stack([index % SIDE + SIDE * index / tokens, index // SIDE % SIDE], 1) / SIDE

    def waves():
        rates, phases = (torch.randn(batch, 1, heads, dim, n, generator=random) for n in (2, 1))
        return (4 * (rates * place[:, None, None]).sum(4) + 9 * phases[..., 0]).cos()

    def noise(size):
        return size * torch.randn(batch, tokens, heads, dim, generator=random)

    features = waves() * (20 / dim**0.5) ** 0.5
    return [features + noise(0.15), features + noise(0.15), waves() + noise(0.3)]


def repeated_tokens(score, seed, frames=16, tokens=1024, noise=0.03, dim=64):
    """One head, in which every frame repeats the same random tokens. A query gives its own copies that score.

    Nothing but those copies matters to it, and now and then one is sorted apart from them all.
    """
    random = torch.Generator().manual_seed(seed)
    x, v = (torch.randn(tokens, dim, generator=random) for _ in range(2))
    x = x / x.norm(dim=1, keepdim=True) * dim**0.5 * (score / dim**0.5) ** 0.5
    copies = (y.repeat(frames, 1) + noise * torch.randn(frames * tokens, dim, generator=random) for y in (x, x, v))
    return [y[None, :, None].bfloat16().float() for y in copies]


def large_queries(factor, share=0.003, tokens=2048, heads=12, dim=64):
    """Noise with flat weights. A few queries are sharp, and their outputs are most of the norm."""
    random = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, tokens, heads, dim, generator=random)
    q[torch.rand(q.shape[:3], generator=random) < share] *= factor
    return [q / 2, k, v]


def outlier_key(factor, tokens=2048, heads=12, dim=64):
    """Noise with one large key, which takes a part of one query's weight. Its value is most of the norm."""
    q, k, v = large_queries(1, 0, tokens, heads, dim)
    key = k[:, 5, None] = factor * k[:, 5, None]
    scores = torch.full((tokens, 1), -8.0).index_fill(0, torch.tensor(7), math.log(tokens / 4))
    q += ((scores * dim**0.5 - (q * key).sum(3)) / key.square().sum(3))[..., None] * key
    v[:, 5] *= 30
    return [q, k, v]


def _spread_out(count, length, seed):
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed))[:count]


def far_keys(q, k, v, count=8):
    """A few queries each look at one key, along a direction of their own. Its value is most of the norm."""
    rows, keys = _spread_out(count, q.shape[1], 1), _spread_out(count, k.shape[1], 2)
    directions = torch.randn(count, 1, q.shape[3], generator=torch.Generator().manual_seed(3))
    directions *= (30 / q.shape[3] ** 0.5) ** 0.5
    q[:, rows] += directions
    k[:, keys] += directions
    v[:, keys] *= 10


def many_far_keys(q, k, v):
    far_keys(q, k, v, q.shape[1] // 100)


def quiet_far_keys(q, k, v):
    """The same, with each pair moved only so far that the key just wins."""
    rows, keys, root = _spread_out(16, q.shape[1], 1), _spread_out(16, k.shape[1], 2), q.shape[3] ** 0.5
    scores = torch.einsum("bqhd,bkhd->bqhk", q[:, rows], k) / root
    lacking = scores.logsumexp(3) - (q[:, rows] * k[:, keys]).sum(3) / root
    directions = torch.randn(16, 1, q.shape[3], generator=torch.Generator().manual_seed(3))
    directions = directions / directions.norm(dim=2, keepdim=True) * (root * (lacking + 3)).sqrt()[..., None]
    q[:, rows] += directions
    k[:, keys] += directions
    v[:, keys] *= 10


def copied_keys(q, k, v):
    """The same, with keys that are in no way unusual."""
    rows, keys = _spread_out(16, q.shape[1], 1), _spread_out(16, k.shape[1], 2)
    k += 0.3 * torch.randn(k.shape, generator=torch.Generator().manual_seed(3))
    q[:, rows] = 8 * k[:, keys]


def sink(q, k, v):
    """One key takes most of every query's weight, and has next to no value."""
    q[..., 0], k[..., 0] = 4, 0
    k[:, 0], v[:, 0] = 0, v[:, 0] / 100
    k[:, 0, :, 0] = 4.5 * q.shape[3] ** 0.5


def huge_value(q, k, v):
    v[:, k.shape[1] // 3] = 20_000 * v[:, k.shape[1] // 3].sign()


def torn_queries(q, k, v):
    """One far key with a large value takes half of the queries. The few on the border feel any change in its score."""
    k[:, 5] = 300 * torch.randn(k[:, 5].shape, generator=torch.Generator().manual_seed(4))
    v[:, 5] *= 30


def scene_cut(q, k, v):
    """The last frames show something else."""
    _, tokens, heads, dim = q.shape
    for x, other in zip((q, k, v), scene(tokens // 7, heads, dim, seed=9, batch=len(q)), strict=True):
        x[:, -(tokens // 7) :] = other


def identical_keys(q, k, v):
    k[:] = k[:, :1].clone()


def one_tile_left(q, k, v):
    mask = torch.zeros(1, 1, 1, k.shape[1], dtype=torch.bool)
    mask[..., 1280:1408] = True
    return mask


def padded_prompt(q, k, v):
    """As HunyuanVideo's, with a length for each sample, and rubbish behind the mask."""
    lengths = k.shape[1] - 200 - 77 * torch.arange(len(q))
    mask = torch.arange(k.shape[1]) < lengths[:, None]
    k[~mask], v[~mask] = 1000, 1000
    return mask[:, None, None]


def nothing(q, k, v):
    pass


TRAPS = [
    nothing,
    far_keys,
    many_far_keys,
    quiet_far_keys,
    copied_keys,
    sink,
    huge_value,
    torn_queries,
    scene_cut,
    identical_keys,
    one_tile_left,
    padded_prompt,
]


def exact(q, k, v, mask=None):
    """In float32, 128 MiB of scores at a time."""
    k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (k, v))
    parts = []
    for some in q.float().transpose(1, 2).split(2**25 // k[..., 0].numel(), 2):
        scores = some @ k.mT / q.shape[3] ** 0.5
        parts.append((scores if mask is None else scores.masked_fill_(~mask, -torch.inf)).softmax(3) @ v)
    return torch.cat(parts, 2).transpose(1, 2)


def errors(out, expected):
    """Of each sample and head."""
    return (out.float() - expected).norm(dim=(1, 3)) / expected.norm(dim=(1, 3))
