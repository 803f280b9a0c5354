"""Diffusers' attention processors on our attention: fused ones for the main families, and twins for all the others."""

from typing import NoReturn

from attnproc.settings import Settings


class EffAttnProcessor:
    """Give this to `set_attn_processor` to move a pipeline, a model or some of its layers to our attention.

    It is a request, and is never installed itself. One `Attention` class serves many model families, and only a layer's
    present processor says what the layer computes, so each layer gets the counterpart of the processor that it has.
    """

    tolerance = 0.0  # Of one that was pickled with none.

    def __init__(self, backend: str = "auto", tolerance: float = 0.0) -> None:
        self.backend, self.tolerance = Settings(backend, tolerance).checked()

    @property
    def settings(self) -> Settings:
        return Settings(self.backend, self.tolerance)

    def __repr__(self) -> str:
        tolerance = f", tolerance={self.tolerance}" if self.tolerance else ""
        return f"EffAttnProcessor(backend={self.backend!r}{tolerance})"

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "EffAttnProcessor cannot be called: give it to set_attn_processor, or use attnproc.patch(model)"
        )
