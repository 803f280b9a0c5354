"""The tables of what real models bring, each as a header and its rows. `benchmarks.render` puts them on the page."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from attnproc.cli.bench.results import Record, Results, both, duration
from benchmarks.denoisers.kinds import Kind
from benchmarks.tolerance_tables import Table

FOLDER = Path(__file__).parent


def _speed(record: Record) -> list[str]:
    return [f"**{record['speedup']:.2f}×**", both(record, "seconds", duration)]


def inputs() -> Table:
    records = Results.read(FOLDER / "h200-real-inputs.json").records
    rows = [
        [case.name, case.dtype, passes, *_speed(record), both(record, "error", "{:.1e}".format)]
        for section, passes in (("forward", "forward"), ("backward", "both"))
        for case, record in records.items()
        if case.section == section
    ]
    return ["Name", "dtype", "Passes", "Speedup", "Time", "Error"], rows


def slower_calls() -> Table:
    def row(record: Record) -> list[str]:
        models = ", ".join(re.sub(r"(?<=.)Transformer.*|Model$", "", name) for name in record["models"])
        call = str(Kind.from_json(record["kind"])).replace(" x ", " × ").replace(" bfloat16", "", 1)
        return [models, call, *_speed(record), *record["backends"]]

    records = json.loads((FOLDER / "h100-denoisers.json").read_bytes())["kinds"]
    slower = sorted((record for record in records if record["speedup"] < 1), key=lambda record: record["speedup"])
    header = ["Models", "Batch × heads × queries × keys × head dim", "Speedup", "Time", "Backend"]
    return header, list(map(row, slower))


TABLES: dict[str, Callable[[], Table]] = {"real-inputs": inputs, "slower-calls": slower_calls}
