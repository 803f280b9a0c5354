"""The choice among backends that are all right: by timing them, once, on this device."""

from attnproc.ops.attention import probe, sample, torch_kernels
from attnproc.ops.attention.arguments import Call
from attnproc.runtime import autotune, choosing
from attnproc.runtime.choosing import BackendRefused, Choice, Explanation
from attnproc.runtime.selfcheck import CAPTURING

LOST = "is slower here than"


def choose(call: Call, ours: Choice | None) -> Choice:
    """The fastest of torch's kernels that pass the self-check, and of our own choice if there is one."""
    entrants = {ours.explanation.backend: ours.kernels} if ours else {}
    refusals = dict(ours.explanation.refusals) if ours else {}
    if not torch_kernels.stock_kernels(call.device):
        refusals["torch"] = (f"has no kernel that attnproc can try on {call.device.type}",)
    for backend in torch_kernels.backends(call.device):
        choice = choosing.first_able([backend], call, probe.check_at_size, warn=ours is not None)
        refusals |= choice.explanation.refusals
        if choice.kernels is not None:
            entrants[backend.name] = choice.kernels
    if not entrants:
        listed = "\n  ".join(f"{name} {reason}" for name in refusals for reason in refusals[name])
        raise BackendRefused(f'backend="torch" cannot serve this call ({call}):\n  {listed}')

    def line_up() -> dict[str, autotune.Run]:
        trial = sample.Sample.like(call)
        return {name: trial.bind(kernels) for name, kernels in entrants.items()}

    winner, *losers = entrants
    if losers:
        key = (call.problem, call.device, sample.size_class(call), *entrants)
        if seconds := autotune.times(key, call.device, line_up):
            winner, *losers = sorted(seconds, key=seconds.__getitem__)
            refusals |= {
                name: (f"{LOST} {winner}: {seconds[name] / seconds[winner]:.2f} times as long",) for name in losers
            }
        else:
            refusals |= dict.fromkeys(losers, (CAPTURING,))
    return Choice(Explanation(winner.split()[0], refusals), entrants[winner])
