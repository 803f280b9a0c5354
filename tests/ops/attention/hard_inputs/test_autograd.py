"""Attention among torch's other machinery: autograd, autocast, checkpointing and the compiler."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnproc
from tests.reference import (
    DEVICE,
    ON_GPU,
    Target,
    assert_same_bits,
    check,
    in_half_precision,
    on,
    once_a_backend,
    run,
    served,
)

SMALL = {} if ON_GPU else {"queries": 19, "keys": 33}
falls_back = pytest.mark.filterwarnings("ignore::attnproc.dispatch.FallbackWarning")


@once_a_backend
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_only_one_input_needs_a_gradient(target, name):
    check(target.case(grads=(name,), **SMALL))


@falls_back
@on(Target("auto", torch.float32), Target("auto", torch.bfloat16), Target("triton", torch.float32))
@pytest.mark.parametrize("shape", [(2, 4, 19, 33), (1, 4, 19, 33), (2, 1, 1, 33), (19, 33)], ids=str)
def test_only_the_mask_needs_a_gradient(target, shape):
    case = target.case(2, 19, 33, heads=4, kv_heads=2, mask=target.random(*shape), grads=())
    check(case)  # The decision that this call leaves behind must not serve the next.
    check(case.but(grads=("mask",)))


@once_a_backend
def test_training_after_inference_on_one_layout(target):
    case = target.case(**SMALL)
    with torch.inference_mode():
        out = run(case.but(grads=()))["out"]
    check(case, {"out": out})
    check(case)


@once_a_backend
def test_backward_twice_through_one_graph(target):
    case = target.case(**SMALL)
    out = case.attend(case.q.requires_grad_(), case.k, case.v)
    first, second = (torch.autograd.grad(out, case.q, case.d_out, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    check(case, {"out": out.detach(), "dq": second})


@once_a_backend
@pytest.mark.parametrize("name", ["k", "out"])
def test_overwriting_a_saved_tensor_raises(target, name):
    case = target.case(**SMALL)
    out = case.attend(case.q.requires_grad_(), case.k, case.v)
    with pytest.raises(RuntimeError, match="inplace"):
        (out if name == "out" else case.k).add_(1)
        out.backward(case.d_out)


@falls_back
@once_a_backend
@pytest.mark.parametrize("change", ["dense", "transposed"])
def test_saved_tensors_may_come_back_with_other_strides(target, change):
    case = target.case(2, 32, 160, heads=2) if ON_GPU else target.case(1, 16, 32)
    (batch, queries, heads, _), keys = case.q.shape, case.k.shape[1]
    by_query = change == "transposed" and target.backend != "mma"
    mask = torch.rand(batch, 1, queries if by_query else 1, keys, device=DEVICE) < 0.7
    case.mask = mask.expand(batch, heads, queries, keys)

    def attend(**inputs):
        pack = torch.Tensor.contiguous if change == "dense" else lambda x: x.mT.contiguous().mT
        with torch.autograd.graph.saved_tensors_hooks(lambda x: pack(x.detach()), lambda x: x):
            return case.attend(**inputs)

    check(case, run(case, attend))


@pytest.mark.parametrize("create_graph", [False, True])
def test_both_passes_drop_the_same_weights(create_graph):
    case = Target("chunked", torch.float64).case(**SMALL)
    out = attnproc.attention(case.q, case.k, case.v.requires_grad_(), dropout_p=0.5, backend="chunked")
    (dv,) = torch.autograd.grad(out, case.v, case.d_out, create_graph=create_graph)
    torch.testing.assert_close((dv * case.v).sum(), (case.d_out * out).sum())  # out is linear in v.


@in_half_precision
def test_autocast_casts_mixed_dtypes(target):
    case = target.case(**SMALL)
    expected = check(case)

    def attend(q, k, v):
        with torch.autocast(DEVICE.type, target.dtype):
            return case.attend(q, k, v)

    results = run(case.but(q=case.q.float()), attend)
    assert [result.dtype for result in results.values()] == [target.dtype, torch.float32, target.dtype, target.dtype]
    assert_same_bits(results, expected)


@once_a_backend
def test_mixed_dtypes_raise_without_autocast(target):
    case = target.case(**SMALL)
    with pytest.raises((TypeError, ValueError), match="float32.*bfloat16"):
        case.attend(case.q.float(), case.k.bfloat16(), case.v.bfloat16())


@once_a_backend
def test_autocast_around_the_backward_pass_changes_nothing(target):
    case = target.case(**SMALL)
    out = case.attend(case.q.requires_grad_(), case.k, case.v)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out.backward(case.d_out)
    assert torch.equal(case.q.grad, run(case)["dq"])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("backend", "dropout_p"),
    [
        *(pytest.param(name, p, marks=getattr(pytest.mark, name)) for name in ("hopper", "mma") for p in (0.0, 0.3)),
        *((name, p) for name in ("triton", "chunked") for p in (0.0, 0.3)),
    ],
)
def test_checkpointing_gives_the_same_bits(backend, dropout_p, reentrant):
    case = Target(backend, torch.float16).case(**SMALL)

    def attend(q, k, v):
        return attnproc.attention(q, k, v, dropout_p=dropout_p, backend=backend)

    def gradients(function):
        torch.manual_seed(1)
        inputs = {name: getattr(case, name).clone().requires_grad_() for name in "qkv"}
        function(*inputs.values()).backward(case.d_out)
        return {name: tensor.grad for name, tensor in inputs.items()}

    assert_same_bits(gradients(lambda *qkv: checkpoint(attend, *qkv, use_reentrant=reentrant)), gradients(attend))


@once_a_backend
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiles_as_one_graph_for_any_length(target, checkpointed):
    first = target.case(**SMALL)

    def attend(q, k, v, mask):
        return (
            checkpoint(first.attend, q, k, v, mask, use_reentrant=False)
            if checkpointed
            else first.attend(q, k, v, mask)
        )

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="inductor" if ON_GPU else "aot_eager")
    for case, stance in (first, "default"), (target.case(queries=23, keys=140), "fail_on_recompile"):
        case.mask = torch.rand(case.k.shape[1], device=DEVICE) < 0.7
        with torch.compiler.set_stance(stance):
            assert_same_bits(run(case, compiled), check(case))


@once_a_backend
@pytest.mark.parametrize("training", [False, True])
def test_operators_pass_opcheck(target, training):
    case = target.case(2, 19, 33, heads=2, kv_heads=1)
    mask_grad = training and target.backend == "chunked"
    mask = target.random(1, 2, 19, 33) if mask_grad else torch.rand(2, 1, 1, 33, device=DEVICE) < 0.7
    dropout = 0.25, torch.tensor(7, device=DEVICE)
    inputs, options = (case.q, case.k, case.v, mask), (False, 0.125, *dropout, target.backend)
    leaves = [tensor.detach().requires_grad_(training and tensor.is_floating_point()) for tensor in inputs]
    with served(case):
        torch.library.opcheck(torch.ops.attnproc.attention, (*leaves, *options, training, mask_grad))
    if training:
        saved = torch.ops.attnproc.attention(*inputs, *options, training, mask_grad)
        torch.library.opcheck(torch.ops.attnproc.attention_backward, (case.d_out, *inputs, *saved, *options, mask_grad))
