"""Make the published tables and chart from the JSON files in benchmarks/: `python -m benchmarks.render`.

A page asks for a table with a pair of lines, `<!-- begin NAME -->` and `<!-- end -->`. What lies between is replaced.
"""

import math
import re
from html import escape
from pathlib import Path

from attnproc.cli.bench.results import Results
from benchmarks.tables import TABLES, read, select, stale

ROOT = Path(__file__).resolve().parent.parent
PAGES = [*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
CHART = ROOT / "docs/speedup.svg"
MARKED = re.compile(r"(<!-- begin (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
STEPS = {"step": "Eager", "graphed": "CUDA graph", "compiled": "Compiled", "lora": "LoRA training"}


def fill(page: str) -> str:
    return MARKED.sub(lambda match: f"{match[1]}\n{TABLES[match[2]]()}\n{match[3]}", page)


def chart(results: Results) -> str:
    """A bar a step, from zero, with a line where stock is. It has its own background, for dark pages."""
    speedups: dict[str, float] = {}
    for section, kind in STEPS.items():
        for record in select(results, section, dtype="bf16").values():
            if "speedup" in record:  # A model's other resolutions have its title, and are left out.
                speedups.setdefault(f"{kind}: {record['workload'].partition(',')[0]}", record["speedup"])
    width, top, pitch = 680, 84, 30
    left = max([220, *(20 + 7 * len(label) for label in speedups)])  # A letter is about 7 wide.
    bottom = top + pitch * len(speedups)
    scale = (width - left - 60) / (math.ceil(max([1, *speedups.values()]) * 10) / 10)
    stock = left + scale
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 16}" width="{width}" role="img"'
        ' font-family="system-ui, sans-serif" font-size="14" fill="#1f2328">',
        "<title>Speedup of a step over stock diffusers</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="16" y="28" font-size="16" font-weight="600">Speedup of a step</text>',
        f'<text x="16" y="48" font-size="12" fill="#59636e">{escape(results.hardware)}, bf16,'
        " random weights, large models cut to a few layers</text>",
    ]
    for index, (label, speedup) in enumerate(speedups.items()):
        y, end = top + pitch * index, left + scale * speedup
        parts += [
            f'<text x="{left - 10}" y="{y + 16}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left}" y="{y}" width="{end - left:.1f}" height="22" fill="#4493f8"/>',
            f'<text x="{max(end, stock) + 8:.1f}" y="{y + 16}" font-weight="600">{speedup:.2f}×</text>',
        ]
    parts += [
        f'<path d="M{stock:.1f} {top - 8}V{bottom}" stroke="#1f2328" stroke-dasharray="4 3"/>',
        f'<text x="{stock:.1f}" y="{top - 13}" text-anchor="middle" font-size="12">stock diffusers</text>',
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


def render() -> dict[Path, str]:
    """What each generated file should hold."""
    return {page: fill(page.read_text(encoding="utf-8")) for page in PAGES} | {CHART: chart(read("h100"))}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text, encoding="utf-8")
    print(stale())
