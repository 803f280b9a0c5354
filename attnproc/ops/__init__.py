"""One folder an operation, each with the same parts. None imports another.

function    what callers use: it takes the cheapest way that is right for the call
reference   plain PyTorch: the specification of the kernels, and the fallback
backends    which kernels there are, why each refuses a call, and running the one chosen
operator    what autograd and torch.compile see
probe       the small, awkward input on which the self-check compares kernels with the reference
"""
