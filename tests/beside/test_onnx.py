"""Patched models export with both of torch's ONNX exporters, and ONNX Runtime gives stock's result on new values."""

import pytest
import torch
from torch import nn

import attnproc
from tests.common import assert_matches
from tests.integrations.test_transformers import tiny
from tests.processors.layers import every_layer, pair

onnxruntime = pytest.importorskip("onnxruntime", reason="needs onnxruntime: pip install .[beside]")
pytestmark = [
    pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"]),
    pytest.mark.filterwarnings(
        "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
    ),
    pytest.mark.usefixtures("without_gradients"),
]


def exported(model, example, dynamo, path):
    torch.onnx.export(model.eval(), (example,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@every_layer
def test_layers(name, dynamo, tmp_path):
    stock, ours = pair(name)
    try:
        run = exported(ours, ours.tokens.clone(), dynamo, tmp_path / "ours.onnx")
    except Exception as error:
        with pytest.raises(type(error)):
            exported(stock, stock.tokens.clone(), dynamo, tmp_path / "stock.onnx")
        pytest.skip(f"the stock layer does not export either: {str(error)[:80]}")
    tokens = torch.randn_like(stock.tokens)
    if name == "hunyuan-video-1.5":  # Its padding sees no key, and an export of SDPA need not give that zeros.
        stock = exported(stock, stock.tokens.clone(), dynamo, tmp_path / "stock.onnx")
    assert_matches(run(tokens), stock(tokens))


class Function(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.modules_used = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x)


def test_a_text_encoder(dynamo, tmp_path):
    stock, ours = tiny("clip_text_model", "sdpa"), tiny("clip_text_model", "sdpa")
    attnproc.patch(ours)
    example, new = torch.randint(3, 50, (2, 2, 9))
    run = exported(Function(lambda x: ours(x).last_hidden_state, ours), example, dynamo, tmp_path / "model.onnx")
    assert_matches(run(new), stock(new).last_hidden_state)


@pytest.mark.parametrize("mask", [None, torch.arange(5) != 2, torch.linspace(-1, 1, 5)], ids=["none", "bool", "float"])
def test_the_function(mask, dynamo, tmp_path):
    attend = Function(lambda x: attnproc.attention(x, x[:, :, :2], x[:, :, 2:], mask=mask, causal=True, scale=0.3))
    example, new = torch.randn(2, 2, 5, 4, 8)
    assert_matches(exported(attend, example, dynamo, tmp_path / "model.onnx")(new), attend(new))
