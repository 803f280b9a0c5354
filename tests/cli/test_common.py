import sys
from types import SimpleNamespace

import pytest
import torch

from attnproc.cli import common


@pytest.mark.parametrize(("hip", "architecture", "runtime"), [(None, "sm90", "cudnn"), ("7.1", "gfx942", "rocm")])
def test_a_card_is_described(no_emulation, monkeypatch, hip, architecture, runtime):
    card = SimpleNamespace(name="A card", major=9, minor=0, gcnArchName="gfx942", total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert common.hardware(torch.device("cuda")) == f"A card ({architecture}, 80 GiB)"
    assert runtime in common.versions()


def test_an_absent_triton_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert common.versions()["triton"] == "absent"


def test_a_card_without_bfloat16_gets_float16(monkeypatch):
    monkeypatch.setattr(common.cards, "architecture", lambda device: 75)
    assert common.half_dtype(torch.device("cuda"), torch.bfloat16) == torch.float16
    assert common.half_dtype(torch.device("cpu"), torch.bfloat16) == torch.float32
