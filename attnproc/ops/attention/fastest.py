"""backend="fastest": autotune among the backends that pass the self-check, once for each size on this device."""

from attnproc.ops.attention import probe, sample, torch_kernels
from attnproc.ops.attention.arguments import Call
from attnproc.runtime import autotune, choosing
from attnproc.runtime.choosing import BackendRefused, Choice, Explanation
from attnproc.runtime.selfcheck import CAPTURING

SLOWER = "is slower here than"


def choose(call: Call, ours: Choice | None) -> Choice:
    """The fastest of torch's kernels that pass the self-check, and of our own choice if there is one."""
    candidates = {ours.explanation.backend: ours.kernels} if ours else {}
    refusals = dict(ours.explanation.refusals) if ours else {}
    if not torch_kernels.stock_kernels(call.device):
        refusals["torch"] = (f"has no kernel that attnproc can try on {call.device.type}",)
    for backend in torch_kernels.backends(call.device):
        choice = choosing.first_able([backend], call, probe.check_at_size, warn=ours is not None)
        refusals |= choice.explanation.refusals
        if choice.kernels is not None:
            candidates[backend.name] = choice.kernels
    if not candidates:
        listed = "\n  ".join(f"{name} {reason}" for name in refusals for reason in refusals[name])
        raise BackendRefused(f'backend="torch" cannot serve this call ({call}):\n  {listed}')

    def bind_candidates() -> dict[str, autotune.Run]:
        inputs = sample.Sample.like(call)
        return {name: inputs.bind(kernels) for name, kernels in candidates.items()}

    best, *others = candidates
    if others:
        key = (call.problem, call.device, sample.size_class(call), *candidates)
        if seconds := autotune.times(key, call.device, bind_candidates):
            best, *others = sorted(seconds, key=seconds.__getitem__)
            refusals |= {
                name: (f"{SLOWER} {best}: {seconds[name] / seconds[best]:.2f} times as long",) for name in others
            }
        else:
            refusals |= dict.fromkeys(others, (CAPTURING,))
    return Choice(Explanation(best.split()[0], refusals), candidates[best])
