"""The published tables, in Markdown. `benchmarks.render` puts each where a page names it."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from attnproc.cli.bench import plan
from attnproc.cli.bench.plan import LONG_SHAPES, Case
from attnproc.cli.bench.results import Record, Results, both, duration, mebibytes, provenance, teraflops
from attnproc.cli.shapes import SHAPES
from benchmarks import sections
from benchmarks.denoisers.calls import RECORDED
from benchmarks.training_examples import EXAMPLES

FOLDER = Path(__file__).parent
SECTIONS = plan.SECTIONS | sections.SECTIONS
BOTH_PASSES = ("backward", "inputs-both", "portable-both")
RIVALS = {
    "fa3": "FlashAttention-3",
    "fa3-deterministic": "FlashAttention-3, deterministic",
    "sage": "SageAttention",
    "flash": "FlashAttention-2",
    "flex": "FlexAttention",
    "efficient": "SDPA's efficient kernel",
}

Records = dict[Case, Record]
Show = Callable[[Record], str]


def read(name: str) -> Results:
    return Results.read(FOLDER / f"{name}.json")


def select(results: Results, section: str, dtype: str | None = None, against: str | None = None) -> Records:
    """In the section's own order, whichever runs they came from. By default, beside its usual rival."""
    names, against = [*SECTIONS[section].workloads], against or SECTIONS[section].rivals[0]
    cases = [x for x in results.records if (x.section, x.against) == (section, against) and dtype in (None, x.dtype)]
    return {case: results.records[case] for case in sorted(cases, key=lambda x: (names.index(x.name), x.dtype))}


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    top, *lines = (f"| {' | '.join(row)} |\n" for row in (header, *rows))
    return top + "|---" * len(header) + "|\n" + "".join(lines)


def speedup(record: Record) -> str:
    return f"{record['speedup']:.2f}×"


def cell(record: Record | None, show: Show = speedup) -> str:
    """A measurement that failed or was refused keeps its place, and says so."""
    if record is None:
        return "–"
    return next((outcome for outcome in ("failed", "refused") if outcome in record), None) or show(record)


def workload(record: Record) -> str:
    return record["workload"].replace(" x ", "×")


def peaks(record: Record) -> str:
    return both(record, "memory", mebibytes).replace(" ", "")


def stock_kernel(record: Record) -> str:
    return record["theirs"]["kernel"]


def with_dtype(title: str, dtype: str) -> str:
    return title if dtype == "bf16" else f"{title}, {dtype}"


def side_by_side(file: str, dtype: str, *columns: tuple[str, str, Show]) -> str:
    """A workload a row. A column is a title, a section, and what to show of that section's record."""
    results = read(file)
    by_name = {each: {case.name: x for case, x in select(results, each, dtype).items()} for _, each, _ in columns}
    names = dict.fromkeys(name for records in by_name.values() for name in records)
    rows = ([name, *(cell(by_name[section].get(name), show) for _, section, show in columns)] for name in names)
    return markdown(["Name", *(title for title, *_ in columns)], rows)


class Row(NamedTuple):
    title: str
    section: str
    dtype: str = "bf16"
    show: Show = speedup


def listing(file: str, *rows: Row) -> str:
    """A section a row, which lists its workloads. One with no record is left out."""
    results, lines = read(file), []
    for title, section, dtype, show in rows:
        if cells := [f"{case.name} {cell(x, show)}" for case, x in select(results, section, dtype).items()]:
            lines.append([with_dtype(title, dtype), ", ".join(cells)])
    return markdown(["Measured", "Results"], lines)


def stale() -> str:
    """The records whose digest of the kernels is not today's, by file. A CPU runs none of the kernels."""
    by_file, today = {}, provenance()["kernels_digest"]
    for path in sorted({*FOLDER.rglob("*.json")} - {RECORDED}):
        results = Results.read(path)
        older = {case: x for case, x in results.records.items() if x.get("kernels_digest") != today}
        if older and not results.hardware.startswith("CPU"):
            names = ["all"] if older == results.records else dict.fromkeys(f"{x.section} {x.name}" for x in older)
            by_file[path.relative_to(FOLDER).as_posix()] = ", ".join(names)
    listed = "; ".join(f"`{file}` ({names})" for file, names in by_file.items())
    return (
        f"These records are older than the kernels: {listed}.\n" if listed else "No record is older than the kernels.\n"
    )


def machine() -> str:
    results = read("h100")
    return f"{results.hardware}; {', '.join(f'{name} {version}' for name, version in results.versions.items())}.\n"


def rivals(file: str, section: str) -> str:
    records = read(file).records
    rows = (
        [title, *(cell(records.get(Case(section, name, "bf16", against))) for name in LONG_SHAPES)]
        for against, title in RIVALS.items()
        if any((case.section, case.against) == (section, against) for case in records)
    )
    return markdown(["Against", *LONG_SHAPES], rows)


def release(triton: str) -> list[int]:
    return [int(part) for part in triton.split(".")[:2]]


def runs_in(folder: str) -> list[Results]:
    """The files that are named for a release of Triton, oldest first."""
    runs = (Results.read(path) for path in FOLDER.glob(f"{folder}/[0-9]*.json"))
    return sorted(runs, key=lambda run: release(run.versions["triton"]))


def worst_error(records: Iterable[Record]) -> str:
    """Ours over stock's."""
    ratios = [x["ours"]["error"] / x["theirs"]["error"] for x in records if x.get("theirs", {}).get("error")]
    return f"{max(ratios):.2f}×" if ratios else "–"


def by_triton(folder: str, sections: Sequence[str], *details: tuple[str, Show]) -> str:
    """A release a column, from files that one card measured. The oldest gives the rows, and their `details`."""
    runs = runs_in(folder)
    rows = (
        [with_dtype(case.name, case.dtype), *(cell(run.records.get(case)) for run in runs)]
        + [cell(record, show) for _, show in details]
        for section in sections
        for case, record in select(runs[0], section).items()
    )
    return markdown(["Name", *(run.versions["triton"] for run in runs), *(title for title, _ in details)], rows)


def geforce() -> str:
    """A shape, dtype and tolerance a row, with a slowed card's shares by pass and release, and the worst errors."""
    runs = runs_in("geforce")
    tritons, passes = sorted({run.versions["triton"] for run in runs}, key=release), ("forward", "backward")
    rows: dict[tuple[float, int, str, str], dict[tuple[str, str], Record]] = {}
    for run, section in itertools.product(runs, passes):
        for case, record in select(run, section).items():
            key = float(run.versions.get("tolerance", 0)), [*SHAPES].index(case.name), case.name, case.dtype
            rows.setdefault(key, {})[section, run.versions["triton"]] = record

    def shares(records: dict[tuple[str, str], Record], section: str) -> list[str]:
        return [cell(records.get((section, triton)), lambda x: f"{x['shares'][section]:.2f}") for triton in tritons]

    def error(records: dict[tuple[str, str], Record], section: str) -> str:
        return worst_error(x for (each, _), x in records.items() if each == section)

    lines = (
        [with_dtype(name, dtype) + (f", tolerance {tolerance:g}" if tolerance else "")]
        + [share for section in passes for share in shares(records, section)]
        + [" / ".join(error(records, section) for section in passes)]
        for (tolerance, _, name, dtype), records in sorted(rows.items())
    )
    titles = (f"{section.capitalize()}, {triton}" for section in passes for triton in tritons)
    return markdown(["Name", *titles, "Error over stock's, output / gradients"], lines)


def language(section: str) -> str:
    """A column for each release that measured the section, natively and as sm86."""
    folders = {"transformers": "", "transformers/sm86": "As sm86, "}
    runs = {prefix + run.versions["triton"]: run for folder, prefix in folders.items() for run in runs_in(folder)}
    columns = {title: records for title, run in runs.items() if (records := select(run, section))}
    if not columns:
        return "There is no record of these yet.\n"
    any_record = {case: x for records in reversed(columns.values()) for case, x in records.items()}
    is_step, rows = section == "lm-step", []
    for case, record in select(Results("", {}, any_record), section).items():
        found = [records.get(case) for records in columns.values()]
        detail = cell(record, peaks) if is_step else worst_error(filter(None, found))
        rows.append([with_dtype(case.name, case.dtype), workload(record), *map(cell, found), detail])
    header = ["Name", "Step" if is_step else "Shape", *columns, "Peak MiB" if is_step else "Error over stock's"]
    cards = sorted({runs[title].hardware.partition(" (")[0] for title in columns})
    return f"{markdown(header, rows)}\nMeasured on an {' and an '.join(cards)}.\n"


def first_steps() -> str:
    runs = [read("h100"), *(run for run in runs_in("tritons") if select(run, "cold"))]
    rows = (
        [
            f"{title} {case.name}",
            *(cell(run.records.get(case), lambda x: duration(x["ours"]["seconds"])) for run in runs),
        ]
        for section, title in (("cold", "Denoising"), ("cold-lora", "LoRA training"))
        for case in select(runs[0], section)
    )
    return markdown(["First step", *(run.versions["triton"] for run in runs)], rows)


def slower_calls() -> str:
    calls = select(read("h100-denoisers"), "denoisers")
    slower = sorted((x.get("speedup", 0), case.name, cell(x)) for case, x in calls.items() if x.get("speedup", 0) < 1)
    listed = ", ".join(f"{name} {figure}" for _, name, figure in slower)
    return f"Of {len(calls)} calls, {len(slower)} are slower than default SDPA: {listed}.\n"


def profiles() -> str:
    def row(case: Case, record: Record) -> list[str]:
        ours = record["ours"]
        times = ours["seconds"], sum(ours["kinds"].values()), ours["kinds"]["attention"]
        return [case.name, *(f"{x * 1e3:.3g}" for x in times), f"{ours['watts']:.0f}", f"{ours['megahertz']:.0f}"]

    records = select(read("h100-profiles"), "profile")
    header = ["Name", "Time, ms", "In GPU kernels", "In attention", "Watts", "MHz"]
    return markdown(header, map(row, records, records.values()))


def tolerance_small_wan() -> str:
    def row(run: Record) -> list[str]:
        psnr = f"{run['mean_psnr']:.1f} / {run['worst_psnr']:.1f}"
        if run["run"] == "another seed":
            return ["Another seed", psnr, "", ""]
        name = {None: "Stock attention", 0: "Exact"}.get(run["tolerance"], f"Tolerance {run['tolerance']}")
        name += f", first {run['exact_steps']} steps exact" if run["exact_steps"] else ""
        kept = f"{run['kept']:.0%}" if run["tolerance"] else ""
        return [name, "" if run["tolerance"] == 0 else psnr, kept, duration(run["seconds_a_step"])]

    runs = read("h100-small-wan").records[Case("video", "small-wan", "bf16", "stock")]["runs"]
    return markdown(["Run", "PSNR in dB, mean / worst", "Tiles kept", "A step"], map(row, runs))


def examples(package: str) -> str:
    columns: dict[str, Show] = {
        "Backend": lambda x: ", ".join(x["backends"]),
        "Step, stock / attnproc": lambda x: both(x, "seconds", lambda seconds: f"{seconds * 1e3:.1f} ms"),
        "Peak, stock / attnproc": lambda x: both(x, "memory", lambda size: f"{size / 2**30:.2f} GiB"),
        "Loss gap": lambda x: f"{x['gaps']['loss']:.3%}",
        "Gradient gap": lambda x: f"{x['gaps']['grad_norm']:.3%}",
    }
    results = read("h100-examples")
    rows = (
        [record["workload"], case.dtype, *(cell(record, show) for show in columns.values())]
        for case, record in select(results, "examples").items()
        if EXAMPLES[case.name].package == package
    )
    source = "Measured on an {}, with torch {torch} and diffusers {diffusers}.\n"
    return f"{markdown(['Model', 'Type', *columns], rows)}\n{source.format(results.hardware, **results.versions)}"


def emulated(card: str) -> str:
    titles = {"forward": "Forward", "inputs": "Real inputs", "step": "Eager", "lora": "LoRA"}
    return listing(f"h100-as-{card}", *(Row(titles[each], each, x) for each in titles for x in ("bf16", "fp16")))


TRAINING_DETAILS = ("Stock's kernel", stock_kernel), ("Peak MiB", peaks)
TABLES: dict[str, Callable[[], str]] = {
    "machine": machine,
    "stale": stale,
    "step": lambda: side_by_side(
        "h100",
        "bf16",
        ("Model", "step", workload),
        ("Speedup", "step", speedup),
        ("Peak MiB", "step", peaks),
    ),
    "other-steps": lambda: listing(
        "h100",
        Row("Eager", "step", "fp16"),
        Row("Replayed from a CUDA graph", "graphed"),
        Row("Compiled by block", "compiled"),
        Row("LoRA training", "lora"),
        Row("Host time of one layer in both passes", "layer"),
    ),
    "first-steps": first_steps,
    "kernels": lambda: side_by_side(
        "h100",
        "bf16",
        ("Shape", "forward", workload),
        ("Speedup", "forward", speedup),
        ("Our TFLOP/s", "forward", lambda x: teraflops(x, "ours")),
    ),
    "other-calls": lambda: listing(
        "h100",
        Row("Forward", "forward", "fp16"),
        Row("Cost of a key-padding mask", "mask", show=lambda x: f"{1 / x['speedup'] - 1:+.0%}"),
        Row("Host time of a warm call", "host"),
    ),
    "cpu": lambda: listing("h100", Row("Forward", "cpu", "fp32")),
    "rivals": partial(rivals, "h100", "forward"),
    "tritons": partial(by_triton, "tritons", ["forward"]),
    "training": partial(by_triton, "training", BOTH_PASSES, ("Shape", workload), *TRAINING_DETAILS),
    "training-rivals": partial(rivals, "training/3.6.0", "backward"),
    "training-sm86": partial(by_triton, "training/sm86", BOTH_PASSES, *TRAINING_DETAILS),
    "training-sm75": partial(by_triton, "training/sm75", BOTH_PASSES, *TRAINING_DETAILS),
    "real-inputs": lambda: listing(
        "h100-real-inputs",
        Row("Forward", "inputs"),
        Row("Forward", "inputs", "fp16"),
        Row("Portable kernels, forward", "portable"),
    ),
    **{section: partial(language, section) for section in ("lm-forward", "lm-backward", "lm-step")},
    "slower-calls": slower_calls,
    "sm86": partial(emulated, "sm86"),
    "sm75": partial(emulated, "sm75"),
    "geforce": geforce,
    "profiles": profiles,
    "tolerance-small-wan": tolerance_small_wan,
    "example-dreambooth": partial(examples, "dreambooth"),
    "example-cogvideox": partial(examples, "cogvideox_lora"),
}
