"""The distinct attention calls that diffusers' denoisers make: their file, and the shapes on which they are timed."""

import json
import math
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from attnproc.cli.shapes import Shape
from benchmarks.denoisers.masks import Mask

RECORDED = Path(__file__).parents[1] / "denoiser-calls.json"
# A call is cut down while it has more work than this, which is a few milliseconds on an H100,
MOST_FLOPS = 2e12
# but keeps enough queries for some 15 waves of tiles, so that an unfilled last wave counts for little.
FEWEST_QUERIES = 2**18

Calls = dict[Shape, dict[str, int]]
"""For each shape, the models that make it, with how often each does in one pass. Its `change` is a `Mask`, if any."""


def shape_of(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Shape:
    """From SDPA's arguments, which are [..., heads, tokens, dim]."""
    *batch, heads, queries, dim = query.shape
    kv_heads, keys, v_dim = value.shape[-3:]
    unusual = (kv_heads if kv_heads != heads else None), (v_dim if v_dim != dim else None)
    change = None if mask is None else Mask.of(mask[(None,) * (4 - mask.dim())])
    return Shape(math.prod(batch), heads, queries, keys, dim, *unusual, causal, change=change)


def describe(shape: Shape) -> str:
    return f"{shape}, {shape.change}" if shape.change else str(shape)


def write(path: Path, header: dict[str, Any], calls: Calls) -> None:
    """JSON with one line a call."""

    def unusual(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in fields if value and name != "sharpness"}

    records = ({"shape": asdict(shape, dict_factory=unusual), "models": models} for shape, models in calls.items())
    lines = ",\n".join(json.dumps(record, separators=(",", ":"), allow_nan=False) for record in records)
    head = json.dumps(header, indent=1).removesuffix("\n}")
    path.write_text(f'{head},\n "calls": [\n{lines}\n]}}\n', encoding="utf-8")


def read(path: Path) -> Calls:
    def frozen(saved: Any) -> Any:
        return tuple(map(frozen, saved)) if isinstance(saved, list) else saved

    def shape(change: dict[str, Any] | None = None, **sizes: Any) -> Shape:
        return Shape(**sizes, change=Mask(**{key: frozen(change[key]) for key in change}) if change else None)

    return {shape(**record["shape"]): record["models"] for record in json.loads(path.read_bytes())["calls"]}


def affordable(shape: Shape) -> Shape:
    """With fewer samples and then fewer heads, if it is huge. Lengths and the grouping of heads stay."""
    group = shape.heads // (shape.kv_heads or shape.heads)
    while shape.flops(backward=False) > MOST_FLOPS:
        if shape.batch > 1:
            smaller = replace(shape, batch=shape.batch - 1)
        else:
            smaller = replace(shape, heads=shape.heads - group, kv_heads=shape.kv_heads and shape.kv_heads - 1)
        if smaller.batch * smaller.heads * smaller.queries < FEWEST_QUERIES:
            break
        shape = smaller
    return shape


def name_of(shape: Shape, models: dict[str, int]) -> str:
    """Such as "Latte-32x16x1024x120x72": the first model that makes the call, and the call's sizes."""
    model = re.sub(r"(?<=.)Transformer.*|Model$", "", next(iter(models)))
    return f"{model}-{shape.batch}x{shape.heads}x{shape.queries}x{shape.keys}x{shape.dim}" + "-mask" * bool(
        shape.change
    )


CALLS = {name_of(shape, models): affordable(shape) for shape, models in read(RECORDED).items()}
