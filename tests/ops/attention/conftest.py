from types import SimpleNamespace

import pytest
import torch

from attnproc.runtime import autotune
from attnproc_kernels.runtime import cards

SHARED_KILOBYTES = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.fixture
def autotuner(monkeypatch):
    """Lists the candidates of each timing. All run, and torch's are the fastest unless `.winner` says otherwise."""

    class Autotuner(list):
        winner = "torch"

    def benchmark(candidates, device):
        timed.append([*candidates])
        for candidate in candidates.values():
            candidate()
        return {name: 1.0 if name.startswith("torch") == (timed.winner == "torch") else 2.0 for name in candidates}

    timed = Autotuner()
    monkeypatch.setattr(autotune, "_benchmark", benchmark)
    return timed


@pytest.fixture
def pretend(monkeypatch):
    """Describe a card to torch. Nothing may launch on it."""

    def pretend(architecture, as_card="", name="A card"):
        major, minor = divmod(architecture, 10)
        sizes = {"shared_memory_per_block_optin": 1024 * SHARED_KILOBYTES[architecture], "total_memory": 2**30}
        card = SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=7, **sizes)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, minor))
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr("attnproc_kernels.runtime.interpreter.INTERPRETING", False)
        monkeypatch.setattr(cards, "emulated", cards.emulated.__wrapped__)
        monkeypatch.setenv("ATTNPROC_AS_CARD", as_card)

    return pretend
