"""What a run was started from, so that a resumed one can tell what has changed. Paths and sharding do not count."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from diffusers.models.model_loading_utils import load_state_dict
from torch import Tensor

from examples.common.family import Family
from examples.common.messages import say
from examples.common.samples import Sample

# Where things go, and secrets.
UNRECORDED = {"output_dir", "cache_dir", "resume_from_checkpoint", "push_to_hub", "hub_model_id", "hub_token"}
SAMPLED_WEIGHTS = 2**16  # Of each tensor. Hashing all of Flux would hold up every start.


def digest(parts: Iterable[bytes]) -> str:
    running = hashlib.sha256()
    for part in parts:
        running.update(part)
    return running.hexdigest()[:32]


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return digest(iter(lambda: file.read(2**20), b""))


def digest_tensors(tensors: Iterable[Tensor]) -> str:
    """Of the values alone, for libraries rename tensors, and in float16, so that the fp16 variant is the same model."""
    digests = set()
    for tensor in filter(Tensor.is_floating_point, tensors):
        stride = tensor.numel() // SAMPLED_WEIGHTS | 1  # Odd, so as not to stay in one column.
        digests.add(digest([tensor.flatten()[::stride].half().numpy(force=True).tobytes()]))
    return digest(map(str.encode, sorted(digests)))


def digest_weights(files: Iterable[Path]) -> str:
    return digest_tensors(tensor for path in files for tensor in load_state_dict(str(path)).values())


def describe_run(family: Family, groups: Sequence[Sequence[Sample]], processes: int) -> dict[str, Any]:
    """Each entry is named as the notice will name it."""
    args, scheduler = family.args, family.pipe.scheduler
    run: dict[str, Any] = {f"--{name}": getattr(args, name) for name in args.flag_names if name not in UNRECORDED}
    run["the number of processes"] = processes
    for name, model in family.replacements.items():
        run[f"the digest of the {name}"] = digest_tensors(model.parameters())[:12]
    run |= {f"the scheduler's {name}": value for name, value in scheduler.config.items() if not name.startswith("_")}
    for kind, group in zip(("training", "class"), groups, strict=False):
        # Names count, because they seed the crops.
        files = digest(json.dumps([sample.path.name, digest_file(sample.path)]).encode() for sample in group)
        captions = digest(json.dumps(sample.caption).encode() for sample in group)
        run[f"the set of {kind} files"] = f"{len(group)} with digest {files[:12]}"
        run[f"the set of {kind} captions"] = f"{len(group)} with digest {captions[:12]}"
    return json.loads(json.dumps(run, default=str))


def name_differences(checkpoint: Path, then: dict[str, Any] | None, now: dict[str, Any]) -> None:
    if then is None:
        say(f"{checkpoint} does not record its base model, data or other flags, so they cannot be compared.")
        return
    for name, value in now.items():
        if then.get(name, value) != value:
            say(f"This run differs from that of {checkpoint.name}: {name} was {then[name]!r}, and is {value!r}.")
