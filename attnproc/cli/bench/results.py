"""The results of a run: their JSON file, and how one reads on a terminal."""

import functools
import hashlib
import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import attnproc_kernels
from attnproc.cli.bench.plan import Case
from attnproc.cli.common import UsageError
from attnproc.ops.attention.serving import served_by

FORMAT = 1

Record = dict[str, Any]


@dataclass
class Results:
    hardware: str
    versions: dict[str, str]
    records: dict[Case, Record] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] != FORMAT:
                raise UsageError(f"{path} has format {saved['format']}, and this version knows format {FORMAT}")
            records = {Case(*(record.pop(key) for key in Case._fields)): record for record in saved["results"]}
            return cls(saved["hardware"], dict(saved["versions"]), records)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} is not a file of benchmark results ({error!r})") from error

    def continue_from(self, path: Path) -> None:
        """Take over a file's records, unless they would not be comparable with ours."""
        saved = self.read(path)
        then, now = ({"hardware": results.hardware} | results.versions for results in (saved, self))
        if changes := [
            f"{key} {then.get(key)}, now {now.get(key)}" for key in then | now if then.get(key) != now.get(key)
        ]:
            raise UsageError(f"{path} was measured with {'; '.join(changes)}. Name another file.")
        self.records = saved.records

    def add(self, case: Case, record: Record) -> None:
        """A run without a peer keeps what a run with it measured."""
        if not (record.get("absent") and "speedup" in self.records.get(case, {})):
            self.records[case] = record

    def is_settled(self, case: Case) -> bool:
        """Whether another try would tell nothing new. A failure may pass, and a peer may since have been installed."""
        return case in self.records and self.records[case].keys().isdisjoint({"failed", "absent"})

    def write(self, path: Path) -> None:
        results = [case._asdict() | record for case, record in self.records.items()]
        saved = {"format": FORMAT, "hardware": self.hardware, "versions": self.versions, "results": results}
        # Renamed into place, so that a run killed at any moment leaves a whole file.
        draft = path.with_name(f"{path.name}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")
            draft.replace(path)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from error


@functools.cache
def provenance() -> dict[str, str]:
    """Which code is measured. An installed package has no commit, but a digest of the kernels needs no git."""
    kernels = Path(attnproc_kernels.__path__[0])
    sources = sorted(path.read_text(encoding="utf-8") for path in kernels.rglob("*.py"))
    found = {"kernels_digest": hashlib.sha256("".join(sources).encode()).hexdigest()[:12]}
    if commit := os.environ.get("ATTNPROC_COMMIT"):  # For a copy of a checkout that left .git behind.
        return {"commit": commit} | found
    # The repository is named, or git would take the project of whoever has a virtual environment inside theirs.
    git = ["git", f"--git-dir={kernels.parents[1] / '.git'}", "rev-parse", "--short", "HEAD"]
    try:
        return {"commit": subprocess.run(git, capture_output=True, text=True, check=True).stdout.strip()} | found
    except (OSError, subprocess.CalledProcessError):
        return found


def duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.0f}"


def teraflops(record: Record, side: str) -> str:
    rate = record["flops"] / record[side]["seconds"] / 1e12
    return f"{rate:.0f}" if rate >= 10 else f"{rate:.2g}"


def both(record: Record, figure: str, show: Callable[[Any], str]) -> str:
    """One figure as "theirs / ours", or nothing where it was not measured."""
    values = [record.get(side, {}).get(figure) for side in ("theirs", "ours")]
    return "" if values == [None, None] else " / ".join("-" if value is None else show(value) for value in values)


_CASE = "{:<12} {:<19} {:<5} {:<17} "
_FIGURES = "{:>7} {:>6} {:>19} {:>13} {:>13} {:>17}  {}"
HEADER = "Pairs read theirs / ours.\n" + (_CASE + _FIGURES).format(
    *Case._fields, "speedup", "spread", "time", "TFLOP/s", "peak MiB", "error", "backend"
)
_SHARES = "{:>7} {:>8} {:>5} {:>6} {:>9} {:>13} {:>17}  {:<12} {}"
_PASSES = ("forward", "backward", "both")
SHARES_HEADER = "Each pass has its share of that peak. Pairs read theirs / ours.\n" + (_CASE + _SHARES).format(
    *Case._fields, *_PASSES, "spread", "time", "peak MiB", "error", "accumulation", "backend"
)


def row(case: Case, record: Record) -> str:
    for outcome in ("failed", "refused"):
        if outcome in record:
            return _CASE.format(*case) + f"{outcome}: {record[outcome]}"
    if "shares" in record:
        return _CASE.format(*case) + _SHARES.format(
            *(f"{record['shares'][name]:.2f}" if name in record["shares"] else "" for name in _PASSES),
            f"{record['ours']['spread']:.1%}",
            duration(record["ours"]["seconds"]),
            both(record, "memory", mebibytes),
            both(record, "error", "{:.1e}".format),
            record["accumulation"],
            served_by(record["backends"]),
        )
    return _CASE.format(*case) + _FIGURES.format(
        f"{record['speedup']:.2f}x" if "speedup" in record else "",
        f"{record['spread']:.1%}" if "spread" in record else "",
        both(record, "seconds", duration),
        f"{teraflops(record, 'theirs')} / {teraflops(record, 'ours')}" if "flops" in record else "",
        both(record, "memory", mebibytes),
        f"{record['difference']:.1e} apart" if "difference" in record else both(record, "error", "{:.1e}".format),
        served_by(record["backends"]),
    )
