"""The accelerate recipe of docs/trainers.md, as it stands there."""

import re
from pathlib import Path

import pytest
import torch
import trainer_kit as kit
from trainer_kit import CODEC, on_ranks, weights

import gradwire as gw
from gradwire.torch.accelerate import compress_prepared

PAGE = Path(__file__).parents[2] / "docs" / "trainers.md"


def accelerator(**arguments):
    kit.as_launched()
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    return Accelerator(cpu=True, **arguments)


def recipe(folder, first_epoch=0, precision="no"):
    page = PAGE.read_text(encoding="utf-8")
    source = re.search(r"## accelerate\n\n```python no-run\n(.*?)```", page, re.DOTALL)[1]
    model, scaled = kit.network(), precision == "scaled"
    made = accelerator(gradient_accumulation_steps=2, mixed_precision="no" if scaled else precision)
    if scaled:
        # accelerate makes a scaler only on a GPU.
        made.scaler = kit.scaler()
    names = {
        **{"accelerator": made, "model": model, "loader": kit.loader()},
        **{"folder": folder, "first_epoch": first_epoch, "epochs": 3},
        "optimizer": torch.optim.Adam(model.parameters(), 1e-2),
        "loss_of": torch.nn.functional.mse_loss,
    }
    exec(source, names)
    assert names["state"].steps == 9
    return weights(model)


@pytest.mark.parametrize("precision", ["no", "bf16", "scaled"])
@on_ranks(2)
def test_a_resumed_run_is_identical_only_with_its_residuals(rank, size, tmp_path, precision):
    with kit.no_warning():
        unbroken = recipe(tmp_path, 0, precision)
        assert recipe(tmp_path, 1, precision) == unbroken
    with kit.residuals_lost():
        assert recipe(tmp_path, 1, precision) != unbroken


@on_ranks(2)
def test_the_loss_scale_changes_no_bit(rank, size, tmp_path):
    assert recipe(tmp_path, precision="scaled") == recipe(tmp_path)


@on_ranks(2)
def test_two_models_keep_their_own_residuals_and_a_refusal_changes_none(rank, size, tmp_path):
    made = accelerator()
    models = made.prepare(kit.network(), kit.network())
    states = [compress_prepared(made, model, CODEC) for model in models]

    def step():
        for model in models:
            model(torch.randn(2, 32) + rank).square().sum().backward()
        return [state.state_dict() for state in states]

    saved = step()
    made.save_state(tmp_path / "a")
    later = step()
    folder = kit.copied(tmp_path / "a", "b")
    path = folder / "gradwire_rank1.pt"
    kit.once(lambda: torch.save(torch.load(path, weights_only=True) | {"steps": -1}, path))
    with pytest.raises(gw.InputError, match="steps"):
        made.load_state(folder)
    assert [state.state_dict() for state in states] == later
    made.load_state(tmp_path / "a")
    assert [state.state_dict() for state in states] == saved
    assert saved[0] != saved[1]


@on_ranks(2)
def test_a_model_that_is_not_under_ddp_is_refused(rank, size):
    with pytest.raises(gw.InputError, match=r"Sequential.*only under DistributedDataParallel"):
        compress_prepared(accelerator(), kit.network())
