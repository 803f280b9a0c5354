import pytest

from attnproc.runtime import autotune


@pytest.fixture
def races(monkeypatch):
    """A clock by which torch wins, unless `races.winner` says otherwise. Every entrant still runs."""

    class Races(list):
        winner = "torch"

    def race(entrants, device):
        held.append([*entrants])
        for entrant in entrants.values():
            entrant()
        return {name: 1.0 if name.startswith("torch") == (held.winner == "torch") else 2.0 for name in entrants}

    held = Races()
    monkeypatch.setattr(autotune, "_race", race)
    return held
