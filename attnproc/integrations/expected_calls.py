"""The calls that an attention layer will make, as far as its attributes tell. No result depends on them."""

import functools
import inspect
from types import CodeType

import torch
from torch import nn

from attnproc.ops.attention import foresight
from attnproc.ops.attention.foresight import ExpectedCall
from attnproc.ops.attention.serving import ExpectedCalls

# Neither library gives its layers a common interface, so these are the names in use, the most telling first.
_DIMS = ("qk_head_dim", "head_dim", "attention_head_size", "key_value_proj_dim", "dim_head", "dim_heads", "head_size")
_HEADS = ("heads", "num_heads", "num_attention_heads", "n_heads", "n_head")
_QUERY_PROJECTIONS = ("to_q", "q_proj", "query", "to_query", "q")
_WIDTHS = ("inner_dim", "embed_dim", "hidden_size", "dim")
_DROPOUTS = ("attention_dropout", "attn_dropout", "attention_probs_dropout_prob", "dropout_prob", "dropout")
_COMPUTED_IN = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CLIP_TOKENS = 77


def of_diffusers(layer: nn.Module, model: nn.Module, trains: bool) -> ExpectedCalls | None:
    """`trains` says that some weight of the model needs a gradient. None if the layer's head dim cannot be read."""
    if (usual := _shared_traits(layer, model, trains)) is None:
        return None
    # Some models hide a prompt's padding by adding -10000.
    masked = {"with a float mask": usual._replace(mask="key bias")} if vars(layer).get("is_cross_attention") else {}
    return _with_variations(usual, masked)


def of_transformers(layer: nn.Module, model: nn.Module, trains: bool, causal: bool) -> ExpectedCalls | None:
    """`causal` says that a module around the layer makes it so."""
    if (usual := _shared_traits(layer, model, trains)) is None:
        return None
    tokens = min(usual.keys, _size(vars(layer).get("config"), "max_position_embeddings") or usual.keys)
    usual = usual._replace(
        kv_heads=max(1, usual.heads // (_size(layer, "num_key_value_groups") or 1)),
        queries=tokens,
        keys=tokens,
        causal=causal or vars(layer).get("is_causal") is True,
        mask="learned bias" if _has_position_bias(layer) else None,
        dropout=layer.training and _has_dropout(layer),
    )
    others = {}
    if usual.mask is None:  # The mask then holds any causal pattern too.
        others["on a padded batch"] = usual._replace(causal=False, mask="bool")
    if vars(layer).get("is_causal") is True and not usual.training:
        others["in decoding"] = usual._replace(causal=False, queries=1)
    return _with_variations(usual, others)


def of_unet(model: nn.Module) -> list[foresight.Layer]:
    """The layers of a UNet or a ControlNet, each of whose levels needs other kernels. A transformer's are all alike."""
    blocks = dict(model.named_children())
    down, up = (list(blocks[name].children()) if name in blocks else [] for name in ("down_blocks", "up_blocks"))
    if not down:
        return []
    lowest, layers = len(down) - 1, []
    middle = [blocks["mid_block"]] if "mid_block" in blocks else []
    for halvings, block in *enumerate(down), *((lowest - i, x) for part in (middle, up) for i, x in enumerate(part)):
        for layer in block.modules():
            is_cross = vars(layer).get("is_cross_attention")
            if is_cross is not None and (call := _shared_traits(layer, model, False)):
                layers.append(foresight.Layer(call.heads, call.dim, halvings, _CLIP_TOKENS if is_cross else None))
    return layers


def made_causal(model: nn.Module) -> set[nn.Module]:
    """The modules inside any that passes `is_causal=True` down, as CLIP's text model does."""
    passing = (module for module in model.modules() if _passes_causal(_forward_code(module)))
    return {inner for module in passing for inner in module.modules()}


def _forward_code(module: nn.Module) -> CodeType | None:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


@functools.cache
def _passes_causal(code: CodeType | None) -> bool:
    # Reading source is slow, and a keyword's name is among the constants.
    if code is None or "is_causal" not in repr(code.co_consts):
        return False
    try:
        return "is_causal=True" in inspect.getsource(code)
    except OSError:
        return False


def _with_variations(usual: ExpectedCall, others: dict[str, ExpectedCall]) -> ExpectedCalls:
    if usual.dtype == torch.float32:
        others["under autocast"] = usual._replace(dtype=torch.float16)
    return ExpectedCalls(usual, tuple(others.items()))


def _shared_traits(layer: nn.Module, model: nn.Module, trains: bool) -> ExpectedCall | None:
    heads = _size(layer, *_HEADS) or _size(vars(layer).get("config"), *_HEADS)
    if not (dim := _size(layer, *_DIMS)):
        children = dict(layer.named_children())
        projections = (_size(children.get(name), "out_features", "out_channels") for name in _QUERY_PROJECTIONS)
        width = next(filter(None, projections), None) or _size(layer, *_WIDTHS)
        if not width:
            return None
        dim = width // (heads or 1)  # A VAE's layer has one head, and does not say so.
    v_dim = _size(layer, "v_head_dim") or dim
    return ExpectedCall(_dtype(layer, model), dim, v_dim, heads or 1, heads or 1, training=trains and layer.training)


def _size(owner: object, *names: str) -> int | None:
    """Not by `getattr`, which would run properties."""
    state = getattr(owner, "__dict__", {})
    return next((state[name] for name in names if type(state.get(name)) is int and state[name] > 0), None)


def _dtype(layer: nn.Module, model: nn.Module) -> torch.dtype:
    """Norms may be kept in float32, so a projection tells. If that is quantised or cast for storage, the model does."""
    dtype = next((weight.dtype for weight in layer.parameters() if weight.dim() > 1), None)
    if dtype not in _COMPUTED_IN:
        dtype = getattr(model, "dtype", None)
    return dtype if dtype in _COMPUTED_IN else torch.bfloat16


def _has_position_bias(layer: nn.Module) -> bool:
    names = [*getattr(_forward_code(layer), "co_varnames", ()), *(name for name, _ in layer.named_parameters())]
    return any("position_bias" in name for name in names)


def _has_dropout(layer: nn.Module) -> bool:
    found = vars(layer) | dict(layer.named_children())
    rates = (getattr(found[name], "p", found[name]) for name in _DROPOUTS if name in found)
    return next((rate for rate in rates if isinstance(rate, int | float)), 0) > 0
