from typing import Literal, NamedTuple

Launch = Literal["forward", "dq", "dkv"]


class Tiles(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    resident: int
    registers: int | None = None
