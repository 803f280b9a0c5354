"""A kind of attention call, and the file that lists the kinds."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnproc.cli.shapes import Inputs
from benchmarks.denoisers.masks import Mask


@dataclass(frozen=True)
class Kind:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    v_dim: int
    dtype: str = "bfloat16"
    causal: bool = False
    mask: Mask | None = None

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> "Kind":
        """From SDPA's arguments, which are [..., heads, tokens, dim]."""
        *batch, heads, queries, dim = query.shape
        described = None if mask is None else Mask.of(mask[(None,) * (4 - mask.dim())])
        kv_heads, keys = key.shape[-3:-1]
        dtype = str(query.dtype).removeprefix("torch.")
        return cls(math.prod(batch), heads, kv_heads, queries, keys, dim, value.shape[-1], dtype, causal, described)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Kind":
        if not (mask := saved.get("mask")):
            return cls(**saved)
        lists = {key: tuple(mask.get(key, ())) for key in ("shape", "values")}
        padding = tuple(map(tuple, mask.get("padding", ())))
        return replace(cls(**saved), mask=Mask(**mask | lists | {"padding": padding}))

    def as_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=lambda fields: {name: value for name, value in fields if value})

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.heads * self.queries * self.keys * (self.dim + self.v_dim)

    def draw(self, device: torch.device) -> Inputs:
        generator = torch.Generator(device).manual_seed(0)
        q, k, v = (
            torch.randn(self.batch, *size, generator=generator, device=device, dtype=getattr(torch, self.dtype))
            for size in (
                (self.queries, self.heads, self.dim),
                (self.keys, self.kv_heads, self.dim),
                (self.keys, self.kv_heads, self.v_dim),
            )
        )
        mask = self.mask.stand_in(self.batch, self.heads, device) if self.mask else None
        return Inputs(q, k, v, q.new_empty(0), mask)  # No backward pass is timed, so there is no dO.

    def __str__(self) -> str:
        heads = f"{self.heads}" + (f"/{self.kv_heads}" if self.kv_heads != self.heads else "")
        dim = f"{self.dim}" + (f"/{self.v_dim}" if self.v_dim != self.dim else "")
        sizes = f"{self.batch} x {heads} x {self.queries} x {self.keys} x {dim} {self.dtype}"
        return sizes + (", causal" if self.causal else "") + (f", {self.mask}" if self.mask else "")


Calls = dict[Kind, dict[str, int]]
"""For each kind, the models that make it, with how often each does in one pass."""


def write(path: Path, header: dict[str, Any], records: list[dict[str, Any]]) -> None:
    """JSON with one line a kind. It is renamed into place, so that a run killed at any moment leaves a whole file."""
    lines = ",\n".join(json.dumps(record, separators=(",", ":")) for record in records)
    head = json.dumps(header, indent=1).removesuffix("\n}")
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(f'{head},\n "kinds": [\n{lines}\n]}}\n', encoding="utf-8")
    draft.replace(path)


def read_calls(path: Path) -> Calls:
    return {Kind.from_json(record["kind"]): record["models"] for record in json.loads(path.read_bytes())["kinds"]}
