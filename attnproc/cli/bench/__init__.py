"""Measure kernels and whole steps beside stock attention. Nothing is downloaded."""

import argparse
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from attnproc import dispatch
from attnproc.cli.bench import kernels, shares, steps
from attnproc.cli.bench.plan import ON_ANY_DEVICE, SECTIONS, WITH_TOLERANCE, Case, select
from attnproc.cli.bench.results import HEADER, SHARES_HEADER, Record, Results, provenance, row
from attnproc.cli.bench.timing import Stopwatch
from attnproc.cli.common import (
    DTYPES,
    UsageError,
    as_stock_would,
    hardware,
    one_line,
    positive,
    synchronize,
    tolerance,
    versions,
)
from attnproc_kernels.runtime import cards


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listed = "; ".join(f"{name}: {section.summary}" for name, section in SECTIONS.items())
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"{listed} (default: forward backward step; with no GPU, cpu)")
    add(
        "--only",
        nargs="+",
        default=[],
        metavar="NAME",
        help="workloads, or patterns such as 'flux*'; --list shows them",
    )
    add("--dtype", nargs="+", default=[], choices=DTYPES, help="default: bf16; fp16 before Ampere; fp32 on a CPU")
    add(
        "--against",
        nargs="+",
        default=[],
        choices=kernels.RIVALS,
        help="for forward and backward; fa3 is FlashAttention-3 and sage SageAttention, if installed (default: sdpa)",
    )
    add("--tolerance", type=tolerance, default=0.0, help=f"for {', '.join(WITH_TOLERANCE)} (default: 0, exact)")
    add(
        "--full", action="store_true", help="more dtypes, rivals and models, as published; SECTION and --only narrow it"
    )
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
    if args.tolerance:
        usual = [*WITH_TOLERANCE] if args.full else ["forward", "step"]
        if exact := [name for name in args.sections if name in SECTIONS and name not in WITH_TOLERANCE]:
            raise UsageError(f"--tolerance is for {', '.join(WITH_TOLERANCE)}, and not for {', '.join(exact)}")
    if slowed := cards.is_slowed(device):
        _refuse_comparisons(args.sections, args.against)
        usual = [name for name in usual if SECTIONS[name].has_shares]
    cases = select(args.sections or usual, args.only, args.dtype, args.against, args.full)
    if slowed:  # --full adds rivals. SDPA stays for its error and its memory.
        cases = [case for case in cases if case.against == "sdpa"]
    if args.list:
        for case in cases:
            print(*case, f"({SECTIONS[case.section].workloads[case.name]})")
        return 0
    if device.type != "cuda" and any(case.section not in ON_ANY_DEVICE for case in cases):
        raise UsageError("torch sees no CUDA or ROCm GPU, and only the cpu and fastest sections run without one")

    watch = Stopwatch(device, args.seconds)
    if slowed:
        watch = replace(watch, peak=shares.checked(shares.measure_peak(watch)))
    # Beside the versions, so that no file mixes tolerances.
    results = Results(hardware(device), versions() | ({"tolerance": str(args.tolerance)} if args.tolerance else {}))
    if args.json:
        if args.json.exists():
            results.continue_from(args.json)
        results.write(args.json)  # a path that cannot be written should fail now, not after the first measurement
    if args.resume:
        cases = [case for case in cases if not results.is_settled(case)]
    return measure_all(cases, watch, results, args.json, args.tolerance)


def _refuse_comparisons(sections: Sequence[str], rivals: Sequence[str]) -> None:
    able = [name for name, section in SECTIONS.items() if section.has_shares]
    if unable := [name for name in sections if name in SECTIONS and name not in able]:
        cure = f"Shares of the peak are for {', '.join(able)}, and not for {', '.join(unable)}"
        raise UsageError(f"{shares.NO_COMPARISON}. {cure}.")
    if set(rivals) - {"sdpa"}:
        raise UsageError(f"{shares.NO_COMPARISON}. Leave out --against.")


def measure_all(
    cases: Sequence[Case], watch: Stopwatch, results: Results, path: Path | None, tolerance: float = 0.0
) -> int:
    print(results.hardware, *(f"{name} {version}" for name, version in results.versions.items()), sep=", ")
    print(f"The slowed float32 peak is {watch.peak}.\n{SHARES_HEADER}" if watch.peak else HEADER, flush=True)
    failures = 0
    with tqdm(cases, unit="case", leave=False, disable=None) as progress:
        for case in progress:
            progress.set_description(f"{case.section} {case.name}")
            record = measure(case, watch, tolerance)
            results.add(case, record)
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


def measure(case: Case, watch: Stopwatch, tolerance: float = 0.0) -> Record:
    section = SECTIONS[case.section]
    workload = section.workloads[case.name]
    dispatch.forget()  # so that backends_used() speaks of this case alone
    start = time.perf_counter()
    try:
        with as_stock_would(watch.device):
            options = {"tolerance": tolerance} if tolerance else {}
            figures = section.measure(workload, DTYPES[case.dtype], case.against, watch, **options)
    except Exception as error:
        traceback.print_exc()
        figures = {"failed": one_line(error)}
    spent = round(time.perf_counter() - start, 1)
    record = {"workload": str(workload), "backends": sorted(dispatch.backends_used()), "spent": spent}
    return record | provenance() | figures


def _still_works(device: torch.device) -> bool:
    """After a bad memory access every later call fails too, and those failures would replace good records."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True
