"""Telling diffusers' own classes from others, and those that attend from those that do not."""

from attnproc.runtime.foreign_code import names_in, names_in_class

SDPA = "scaled_dot_product_attention"
DISPATCH = "dispatch_attention_fn"


def is_stock(cls: type) -> bool:
    return cls.__module__.startswith("diffusers.")


def calls_sdpa(cls: type) -> bool:
    """Whether `cls` calls SDPA, directly or through diffusers' dispatcher."""
    return not names_in_class(cls).isdisjoint((SDPA, DISPATCH))


def uses_dispatcher(cls: type) -> bool:
    return DISPATCH in names_in_class(cls)


def attends(function: object) -> bool:
    return not names_in(function).isdisjoint((SDPA, DISPATCH))
