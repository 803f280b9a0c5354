"""A mask in a few numbers, and a mask like it that is rebuilt from those."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnproc.cli.shapes import Inputs
from attnproc_kernels.attention.problem import varies_along

AXES = "bhqk"
COMPARED_QUERIES = 257

# Whether a query sees a key, given both places and whether each is a real token, which is to say no padding.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]
PATTERNS: dict[str, Rule] = {
    "padding": lambda q, k, real_q, real_k, reach: real_k,
    "padded-pairs": lambda q, k, real_q, real_k, reach: real_q & real_k,
    "segments": lambda q, k, real_q, real_k, reach: real_q == real_k,
    "causal": lambda q, k, real_q, real_k, reach: (k <= q) & real_k,
    "window": lambda q, k, real_q, real_k, reach: (q - k).abs() <= reach,
}


@dataclass(frozen=True)
class Mask:
    dtype: str
    shape: tuple[int, ...]
    varies: str  # the axes that are not broadcast, by a size of 1 or a stride of 0
    pattern: str = "noise"  # the nearest of PATTERNS, or noise where the values depend on the weights
    padding: tuple[tuple[int, int], ...] = ()  # spans of keys
    reach: int = 0  # of a window
    values: tuple[str, ...] = ()  # what a float mask adds to a hidden key and to a seen one; JSON has no -inf

    @classmethod
    def of(cls, mask: Tensor) -> "Mask":
        """The pattern is that of the first head, in the sample that hides the most."""
        varies = "".join(name for axis, name in enumerate(AXES) if varies_along(mask, axis))
        layout = cls(str(mask.dtype).removeprefix("torch."), tuple(mask.shape), varies)
        if mask.is_meta:
            return layout
        rows = torch.linspace(0, mask.shape[2] - 1, COMPARED_QUERIES).round().long().unique()
        seen = min(mask[:, 0, rows], key=lambda sample: sample.double().sum().item())
        if seen.is_floating_point():
            layout = replace(layout, values=(str(seen.min().item()), str(seen.max().item())))
            seen = seen == seen.max()
        # Padding is what even the query that sees the most does not see.
        edges = torch.nn.functional.pad(seen[seen.sum(1).argmax()], (1, 1), value=True).diff().nonzero().view(-1, 2)
        padding = tuple((start, stop) for start, stop in edges.tolist())
        candidates = [replace(layout, pattern=name, padding=padding) for name in PATTERNS if name != "window"]
        candidates.append(replace(layout, pattern="window", reach=int(seen[0].sum()) - 1))
        return min(candidates, key=lambda candidate: int((candidate.sees(rows) != seen).sum()))

    def sees(self, rows: Tensor) -> Tensor:
        """[rows, keys], True where the query sees the key."""
        keys = torch.arange(self.shape[3], device=rows.device)
        real = torch.ones(max(self.shape[2:]), dtype=torch.bool, device=rows.device)
        for start, stop in self.padding:
            real[start:stop] = False
        seen = PATTERNS[self.pattern](rows[:, None], keys, real[rows, None], real[keys], self.reach)
        return seen.expand(len(rows), len(keys))

    def __call__(self, inputs: Inputs) -> Inputs:
        """The inputs with such a mask, broadcast as the model's own is."""
        (batch, _, heads, _), device = inputs.q.shape, inputs.q.device
        shape = [min(batch, self.shape[0]), min(heads, self.shape[1]), *self.shape[2:]]
        stored = [size if name in self.varies else 1 for name, size in zip(AXES, shape, strict=True)]
        dtype = torch.bool if self.dtype == "bool" else inputs.q.dtype
        if self.pattern == "noise":
            noise = torch.randn(stored, device=device, generator=torch.Generator(device).manual_seed(0))
            return inputs._replace(mask=(noise > -1 if dtype == torch.bool else noise.to(dtype)).expand(shape))
        plane = self.sees(torch.arange(stored[2], device=device))[:, : stored[3]]
        if self.values:
            hidden, seen = (torch.tensor(float(value), dtype=dtype, device=device) for value in self.values)
            plane = torch.where(plane, seen, hidden)
        return inputs._replace(mask=plane.expand(stored).contiguous().expand(shape))

    def __str__(self) -> str:
        return f"{self.dtype} mask by {self.varies} ({self.pattern})"
