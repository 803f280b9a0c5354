"""What the portable kernels are compiled for."""

from dataclasses import dataclass

from attnproc_kernels.attention.common import params


@dataclass(frozen=True, kw_only=True)
class Config(params.Config):
    """Head dims are padded with zeros to the widths of their `pieces`. `tuning.Tiles` explains the first three."""

    held: int
    streamed: int
    channels: int
    widths: tuple[int, int]
    v_widths: tuple[int, int]
    in_tf32: bool  # float32 as three products on the tensor cores
    mma_sync: bool  # whether the products take both operands from registers
