"""The tables of docs/tolerance.md, each as a header and its rows. `benchmarks.render` puts them on the page."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attnproc.cli.bench.results import duration

Record = dict[str, Any]
Table = tuple[list[str], list[list[str]]]

STAGES = {
    "Ordering": "survey_tokens tally_members move_centres rank_tokens make_sieves mark_outliers sort",
    "Stand-ins and risk": "pool_keys weigh_stakes rank_tiles",
    "Probes and lists": "probe_tiles price_cuts choose_routes list_tiles",
    "Kept tiles": "hopper_forward",
    "Adding the stand-ins": "add_pooled_keys",
}
LAYERS = 12


def _read(name: str) -> Record:
    return json.loads(Path(__file__).with_name(f"{name}.json").read_bytes())


def _cards(kind: str) -> list[tuple[Record, Record]]:
    """Each case on the H100, and as sm86."""
    return list(zip(_read("h100-tolerance")[kind], _read("h100-as-sm86-tolerance")[kind], strict=True))


def _clip(record: Record) -> str:
    form = "" if record["form"] == "plain" else f", {record['form']}"
    return f"{record['photo']}, {record['frames'] * record['side'] ** 2:,} tokens{form}"


def clips() -> Table:
    rows = [
        [
            _clip(own),
            f"{own['tolerance']:g}",
            f"**{own['speedup']:.2f}×**",
            f"{older['speedup']:.2f}×",
            f"{own['kept']:.0%}",
            f"{own['estimated_error']:.3f} / {own['mean_error']:.3f}",
            f"{max(own['worst_error'], older['worst_error']):.4f}",
            f"{own['heads_over'] + older['heads_over']} of {own['heads'] + older['heads']}",
        ]
        for own, older in _cards("clips")
    ]
    errors = ["Mean error, estimated / true", "Worst head", "Heads over"]
    return ["Clip", "Tolerance", "H100", "As sm86", "Tiles kept", *errors], rows


def noise() -> Table:
    names = {"wan": "A step of Wan 1.3B, 4 layers, random weights"}
    rows = [
        [names.get(own["name"], f"{own['name']}, noise"), f"{own['tolerance']:g}"]
        + [f"{record['speedup']:.2f}×" for record in (own, older)]
        for own, older in _cards("noise")
    ]
    return ["Case", "Tolerance", "H100", "As sm86"], sorted(rows)


def profile() -> Table:
    def row(record: Record) -> list[str]:
        stages = (sum(record["kernels"][kernel] for kernel in kernels.split()) for kernels in STAGES.values())
        return [_clip(record), *(duration(seconds / LAYERS) for seconds in (record["theirs"]["seconds"], *stages))]

    return ["Clip", "cuDNN", *STAGES], [row(own) for own, _ in _cards("clips") if own["tolerance"] == 0.05]


def small_wan() -> Table:
    def row(run: Record) -> list[str]:
        if run["run"] == "another seed":
            return ["Another seed", f"{run['mean_psnr']:.1f} / {run['worst_psnr']:.1f}", "", ""]
        name = {None: "Stock attention", 0: "Exact"}.get(run["tolerance"], f"Tolerance {run['tolerance']}")
        name += f", first {run['exact_steps']} steps exact" if run["exact_steps"] else ""
        psnr = "" if run["tolerance"] == 0 else f"{run['mean_psnr']:.1f} / {run['worst_psnr']:.1f}"
        return [name, psnr, f"{run['kept']:.0%}" if run["tolerance"] else "", duration(run["seconds_a_step"])]

    return ["Run", "PSNR in dB, mean / worst", "Tiles kept", "A step"], list(map(row, _read("h100-small-wan")["runs"]))


TABLES: dict[str, Callable[[], Table]] = {
    "tolerance-clips": clips,
    "tolerance-noise": noise,
    "tolerance-profile": profile,
    "tolerance-small-wan": small_wan,
}
