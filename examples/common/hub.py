"""--push_to_hub: the login is checked before training, and the result is uploaded after it is saved."""

import textwrap
from argparse import Namespace
from contextlib import AbstractContextManager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, ModelCardData, get_token
from huggingface_hub.errors import HfHubHTTPError

from examples.common.family import Family
from examples.common.messages import InputError, explained, say


def talking(args: Namespace, failure: str) -> AbstractContextManager[None]:
    return explained(failure, secret=args.hub_token or get_token())


def check_login(args: Namespace) -> None:
    if not (args.hub_token or get_token()):
        raise InputError("--push_to_hub needs a login. Run `hf auth login`, set HF_TOKEN, or pass --hub_token.")
    with talking(args, "--push_to_hub could not log in to the Hub"):
        HfApi(token=args.hub_token).whoami()


def open_repository(args: Namespace) -> str:
    """Create it if need be, make sure that this login may write to it, and return its full name."""
    api, name = HfApi(token=args.hub_token), args.hub_model_id or args.output_dir.resolve().name
    with talking(args, f"--push_to_hub cannot write to the repository {name!r}, which --hub_model_id can change"):
        repository = api.create_repo(name, exist_ok=True).repo_id
        try:
            api.auth_check(repository, write=True)
        except HfHubHTTPError as error:
            if error.response.status_code in (401, 403):  # Anything else says nothing about the login.
                raise
    return repository


def model_card(family: Family) -> str:
    args, pipeline = family.args, type(family.pipe).__name__
    base = args.pretrained_model_name_or_path
    local = Path(base).is_dir()  # The Hub rejects a path as a base model, and a path is nobody else's business.
    if local:
        base = Path(base).resolve().name
    data = ModelCardData(
        base_model=None if local else base,
        library_name="diffusers",
        pipeline_tag=family.task,
        tags=["diffusers", family.task, *["lora"] * bool(args.rank)],
        instance_prompt=(prompt := getattr(args, family.prompt_flag, None) or None),
    )
    code = ["from diffusers import DiffusionPipeline", ""]
    code.append(f"pipe = DiffusionPipeline.from_pretrained({(base if args.rank else args.hub_model_id)!r})")
    if args.rank:
        code.append(f"pipe.load_lora_weights({args.hub_model_id!r})")
    if prompt:
        code.append(f"result = pipe({prompt!r})")
    kind = f"A LoRA of rank {args.rank} for" if args.rank else "A full fine-tune of"
    paragraphs = [
        f"---\n{data.to_yaml()}\n---",
        f"# {args.hub_model_id}",
        f"{kind} a {pipeline}. Trained: {', '.join(f'`{name}`' for name in family.trained)}.",
        textwrap.indent("\n".join(code), "    "),  # Indented, because a prompt could close a fence.
        "The base model's licence applies.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def upload(args: Namespace, names: list[str], card: str) -> None:
    """Only these files and the card: whatever else the folder holds is private."""
    with talking(args, f"The result is saved in {args.output_dir}, but its upload to {args.hub_model_id} failed"):
        files = [CommitOperationAdd(name, args.output_dir / name) for name in names]
        files.append(CommitOperationAdd("README.md", card.encode()))
        HfApi(token=args.hub_token).create_commit(args.hub_model_id, files, commit_message="Add the trained weights")
    say(f"Uploaded the result to {args.hub_model_id}.")
