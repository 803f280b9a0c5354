"""Calls that are wrong get an error that names the cause, and calls that are empty get what SDPA gives."""

import pytest
import torch

import attnproc
from tests.reference import DEVICE, Target, on, run, stock


def zeros(*shape, dtype=torch.float32, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


WRONG = {
    "3-D q": (lambda: {"q": zeros(2, 5, 32)}, r"2, 5, 32"),
    "5-D v": (lambda: {"v": zeros(2, 7, 4, 8, 1)}, r"2, 7, 4, 8, 1"),
    "batch": (lambda: {"k": zeros(3, 7, 4, 8), "v": zeros(3, 7, 4, 8)}, "batch"),
    "keys of k and v": (lambda: {"v": zeros(2, 6, 4, 8)}, r"2, 6, 4, 8"),
    "heads of k and v": (lambda: {"v": zeros(2, 7, 2, 8)}, r"2, 7, 2, 8"),
    "heads that do not divide": (lambda: {"k": zeros(2, 7, 3, 8), "v": zeros(2, 7, 3, 8)}, "heads"),
    "no kv heads": (lambda: {"k": zeros(2, 7, 0, 8), "v": zeros(2, 7, 0, 8)}, "heads"),
    "dim of k": (lambda: {"k": zeros(2, 7, 4, 16)}, "dim"),
    "dtype of v": (lambda: {"v": zeros(2, 7, 4, 8, dtype=torch.float16)}, "float16"),
    "integers": (lambda: dict.fromkeys("qkv", zeros(2, 7, 4, 8, dtype=torch.int32)), "int32"),
    "complex": (lambda: dict.fromkeys("qkv", zeros(2, 7, 4, 8, dtype=torch.complex64)), "complex64"),
    "float8": (lambda: dict.fromkeys("qkv", zeros(2, 7, 4, 8, dtype=torch.float8_e4m3fn)), "float8"),
    "device of k": (lambda: {"k": zeros(2, 7, 4, 8, device="meta")}, "meta"),
    "device of the mask": (lambda: {"mask": zeros(5, 7, device="meta")}, "meta"),
    "keys of the mask": (lambda: {"mask": zeros(5, 8)}, "mask"),
    "[batch, keys] mask": (lambda: {"mask": zeros(2, 7)}, "mask"),
    "heads of the mask": (lambda: {"mask": zeros(2, 2, 5, 7)}, "mask"),
    "5-D mask": (lambda: {"mask": zeros(1, 2, 4, 5, 7)}, "mask"),
    "dropout below 0": (lambda: {"dropout_p": -0.1}, "dropout"),
    "dropout above 1": (lambda: {"dropout_p": 1.1}, "dropout"),
    "backend": (lambda: {"backend": "flash"}, "(?s)flash.*chunked|chunked.*flash"),
}


@pytest.mark.parametrize("function", [attnproc.attention, attnproc.explain])
@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_call_names_its_fault(function, fault):
    right = {"q": zeros(2, 5, 4, 8), "k": zeros(2, 7, 4, 8), "v": zeros(2, 7, 4, 8), "backend": "chunked"}
    function(**right)  # No remembered decision may let the wrong call through.
    changes, message = WRONG[fault]
    with pytest.raises((TypeError, ValueError), match=message):
        function(**right | changes())


@on(*(Target(backend, torch.float16) for backend in ("auto", "hopper", "triton", "chunked")))
@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "heads"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.filterwarnings("error::attnproc.dispatch.FallbackWarning")
def test_empty_inputs_give_zeros_of_the_right_shape(target, empty, masked):
    sizes = {"batch": 2, "queries": 5, "keys": 7, "heads": 2} | {empty: 0}
    case = target.case(**sizes, mask=zeros(sizes["keys"]) == 0 if masked else None)
    results = run(case)
    assert [result.shape for result in results.values()] == [t.shape for t in (case.q, case.q, case.k, case.v)]
    assert not any(result.any() for result in results.values())


@on(Target("auto", torch.float32))
@pytest.mark.filterwarnings("ignore::attnproc.dispatch.FallbackWarning")
def test_an_empty_head_dim_gives_the_mean_of_v(target):
    case = target.case(queries=5, keys=7, dim=0, v_dim=8, grads=())
    torch.testing.assert_close(run(case), stock(case, torch.float32))


def test_meta_tensors_give_the_shape():
    q, k, v = (zeros(*shape, device="meta") for shape in [(2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 3)])
    assert attnproc.attention(q, k, v).shape == (2, 5, 4, 3)
