"""Measure kernels and whole steps beside stock attention. Nothing is downloaded."""

import argparse
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from attnproc import dispatch
from attnproc.cli.bench import kernels, steps
from attnproc.cli.bench.plan import ON_ANY_DEVICE, SECTIONS, Case, select
from attnproc.cli.bench.results import HEADER, Record, Results, row
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.common import DTYPES, UsageError, as_stock_would, hardware, one_line, positive, synchronize, versions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listed = "; ".join(f"{name}: {section.summary}" for name, section in SECTIONS.items())
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{listed} (default: forward backward step; with no GPU, cpu)")
    add("--only", nargs="+", default=[], metavar="NAME", help="the shapes and models to measure; --list shows them")
    add("--dtype", nargs="+", default=[], choices=DTYPES, help="default: bf16; fp16 before Ampere; fp32 on a CPU")
    add("--against", nargs="+", default=[], choices=kernels.RIVALS, help="for forward and backward (default: sdpa)")
    add("--full", action="store_true", help="all that the published tables hold; SECTION and --only narrow it")
    add(
        "--seconds",
        type=positive(float),
        default=0.15,
        help="what each side gets in each of seven rounds (default: 0.15)",
    )
    add("--json", type=Path, metavar="FILE", help="save each result here at once, beside those that it already holds")
    add("--resume", action="store_true", help="skip what the --json file already holds, unless it failed")
    add("--list", action="store_true", help="show what would be measured, and stop")


def run(args: argparse.Namespace) -> int:
    if args.full and (args.dtype or args.against):
        raise UsageError("--full chooses the dtypes and the rivals itself, so leave out --dtype and --against")
    if args.resume and not args.json:
        raise UsageError("--resume needs the --json file of the run to resume")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    usual = [*SECTIONS] if args.full else ["forward", "backward", "step"] if device.type == "cuda" else ["cpu"]
    cases = select(args.sections or usual, args.only, args.dtype, args.against, args.full)
    if args.list:
        for case in cases:
            print(*case, f"({SECTIONS[case.section].workloads[case.name]})")
        return 0
    if device.type != "cuda" and any(case.section not in ON_ANY_DEVICE for case in cases):
        raise UsageError("torch sees no CUDA or ROCm GPU, and only the cpu and fastest sections run without one")

    results = Results(hardware(device), versions())
    if args.json:
        if args.json.exists():
            results.continue_from(args.json)
        results.write(args.json)  # a path that cannot be written should fail now, not after the first measurement
    if args.resume:
        cases = [case for case in cases if case not in results.records or "failed" in results.records[case]]
    return measure_all(cases, Stopwatch(device, args.seconds), results, args.json)


def measure_all(cases: Sequence[Case], watch: Stopwatch, results: Results, path: Path | None) -> int:
    print(results.hardware, *(f"{name} {version}" for name, version in results.versions.items()), sep=", ")
    print(HEADER, flush=True)
    failures = 0
    with tqdm(cases, unit="case", leave=False, disable=None) as progress:
        for case in progress:
            progress.set_description(f"{case.section} {case.name}")
            record = results.records[case] = measure(case, watch)
            if path:
                results.write(path)
            with progress.external_write_mode():
                print(row(case, record), flush=True)
            if "failed" in record:
                failures += 1
                if not _still_works(watch.device):
                    print("The GPU accepts no more work from this process; --resume continues.", file=sys.stderr)
                    return 1
    steps.release_model()
    if failures:
        print(f"{failures} of {len(cases)} measurements failed.", file=sys.stderr)
    return int(failures > 0)


def measure(case: Case, watch: Stopwatch) -> Record:
    section = SECTIONS[case.section]
    workload = section.workloads[case.name]
    dispatch.forget()  # so that backends_used() speaks of this case alone
    start = time.perf_counter()
    try:
        with as_stock_would(watch.device):
            figures = section.measure(workload, DTYPES[case.dtype], case.against, watch)
    except Exception as error:
        traceback.print_exc()
        figures = {"failed": one_line(error)}
    spent = round(time.perf_counter() - start, 1)
    return {"workload": str(workload), "backends": sorted(dispatch.backends_used()), "spent": spent} | figures


def _still_works(device: torch.device) -> bool:
    """After a bad memory access every later call fails too, and those failures would replace good records."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True
