import pytest

from attnproc.runtime import autotune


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
