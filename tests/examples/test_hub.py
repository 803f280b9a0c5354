"""Downloads and uploads, against a mock of the Hub."""

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from examples.common.messages import InputError
from tests.examples.conftest import contents
from tests.examples.mock_hub import TOKEN, USER

PUSH = {"push_to_hub": True, "hub_token": TOKEN, "max_train_steps": 1}
LORA = "pytorch_lora_weights.safetensors"


def test_a_lora_of_a_model_from_the_hub_is_uploaded_with_its_card(hub, train, model, tmp_path, capsys):
    hub.repositories["test-org/base"] = contents(model("sd"))
    prompt = 'a "sks": ball\n---\n``` {x} é'
    options = {"pretrained_model_name_or_path": "test-org/base", "cache_dir": tmp_path / "cache", "rank": 2}
    options |= {"instance_prompt": prompt, "checkpointing_steps": 1, "report_to": "tensorboard"}
    run = train("sd", output_dir=tmp_path / "dog", **PUSH, **options)

    uploaded, saved = hub.repositories[f"{USER}/dog"], contents(run.output)
    assert uploaded == {name: saved[name] for name in (LORA, "README.md")}
    card = ModelCard(uploaded["README.md"].decode())
    assert (card.data.base_model, card.data.instance_prompt) == ("test-org/base", prompt)
    assert f"pipe.load_lora_weights('{USER}/dog')" in card.text
    assert len(list((tmp_path / "cache").glob("models--test-org--base/snapshots/*/*/*.safetensors"))) == 3
    assert TOKEN not in "".join(capsys.readouterr())
    assert not [name for name, content in saved.items() if TOKEN.encode() in content]

    train("sd", output_dir=run.output, resume_from_checkpoint="latest", hub_model_id="puppy", **PUSH, **options)
    assert f"{USER}/puppy" in (run.output / "README.md").read_text("utf-8")


def test_a_pipeline_is_uploaded_without_the_users_files(hub, train, model, tmp_path):
    mine = {"README.md": b"my notes", "vae/mine.safetensors": b"mine"}
    (tmp_path / "out" / "vae").mkdir(parents=True)
    for name, content in mine.items():
        (tmp_path / "out" / name).write_bytes(content)
    run = train("sd", output_dir=tmp_path / "out", hub_model_id="test-org/dog", **PUSH)
    uploaded = hub.repositories["test-org/dog"]
    card = uploaded.pop("README.md").decode()
    assert uploaded.keys() == contents(model("sd")).keys()
    assert contents(run.output).items() >= (uploaded | mine).items()
    assert "base_model" not in card and str(model("sd")) not in card


@pytest.mark.parametrize(
    ("options", "forbidden", "message"),
    [
        ({"hub_token": None}, None, "needs a login"),
        ({"hub_token": "hf_expired"}, None, "could not log in"),
        ({"hub_token": "hf_expired\n"}, None, "could not log in"),
        ({"hub_model_id": "my dog"}, None, "cannot write to the repository 'my dog'"),
        ({}, "/repos/create", "cannot write to the repository"),
        ({}, "/auth-check/write", "cannot write to the repository"),
    ],
)
def test_the_login_is_checked_before_training(options, forbidden, message, hub, refusal):
    hub.forbidden = forbidden
    line = refusal("sd", **PUSH | options)
    assert message in line and "hf_expired" not in line and TOKEN not in line


def test_a_failed_upload_loses_nothing(hub, train, tmp_path, monkeypatch):
    hub.forbidden = "/commit/"
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(InputError, match="is saved in .*out, but its upload to .* failed") as failure:
        train("2b", output_dir=tmp_path / "out", **PUSH | {"hub_token": None})
    assert TOKEN not in str(failure.value)
    saved, expected = (load_file(out / LORA) for out in (tmp_path / "out", train("2b", max_train_steps=1).output))
    torch.testing.assert_close(saved, expected)


def test_a_token_behind_a_misspelt_flag_is_not_printed(train, capsys):
    with pytest.raises(SystemExit):
        train("sd", hub_tokn=TOKEN)
    assert capsys.readouterr().err.endswith("unrecognized arguments: --hub_tokn\n")
