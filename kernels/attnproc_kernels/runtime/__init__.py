"""Compiling a kernel, and launching it on a GPU or in Triton's interpreter. This file needs no Triton."""


class DoesNotFit(Exception):
    """Even the smallest tiles need more shared memory than the card has."""
