"""`CompressionCallback` under Lightning's real Trainer."""

import pickle
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import trainer_kit as kit
from trainer_kit import CODEC, on_ranks, weights

import gradwire as gw

FILES = {"max_gather_bytes": 0}
both_places = pytest.mark.parametrize("options", [{}, FILES], ids=["gathered", "files"])


def module(fail_at=None):
    from lightning.pytorch import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = kit.network()

        def training_step(self, batch, index):
            if self.global_step == fail_at:
                raise ArithmeticError
            return torch.nn.functional.mse_loss(self.network(batch[0]).float(), batch[1])

        def validation_step(self, batch, index):
            self.log("rank", float(self.global_rank) + self.network(batch[0]).sum() * 0)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    return Module()


def make(folder, options, saving=None, scaled=False, callbacks=(), **arguments):
    """With no `options` there is no callback."""
    kit.as_launched()
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins import MixedPrecision

    from gradwire.torch.lightning import CompressionCallback

    callback = None if options is None else CompressionCallback(CODEC, **options)
    saver = ModelCheckpoint(folder, **{"filename": "{epoch}", "save_top_k": -1} | (saving or {}))
    defaults = {
        **{"accelerator": "cpu", "strategy": "ddp", "devices": dist.get_world_size()},
        **{"logger": False, "enable_progress_bar": False, "enable_model_summary": False},
        **{"max_epochs": 3, "accumulate_grad_batches": 2, "default_root_dir": folder},
        "plugins": [MixedPrecision("16-mixed", "cpu", kit.scaler())] if scaled else None,
        "callbacks": [one for one in (saver, callback, *callbacks) if one],
    }
    return Trainer(**defaults | arguments), callback


def fit(folder, options, resume=None, **arguments):
    trainer, callback = make(folder, options, **arguments)
    trainer.fit(model := module(), kit.loader(), kit.loader(), ckpt_path=resume, weights_only=True)
    return weights(model), callback and callback.state


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"warmup_steps": 1}, {"val_check_interval": 2}),
        (FILES, {"precision": "bf16-mixed"}),
        ({"strategy": "sharded"}, {"scaled": True}),
    ],
    ids=["validating", "files-bf16", "scaled-sharded"],
)
@on_ranks(2)
def test_a_resumed_run_is_identical_only_with_its_residuals(
    rank, size, tmp_path, options, arguments
):
    arguments = arguments | {"saving": {"save_on_train_epoch_end": True}}
    checkpoint = tmp_path / "a" / "epoch=0.ckpt"
    with kit.no_warning():
        unbroken, state = fit(tmp_path / "a", options, **arguments)
        resumed, resumed_state = fit(tmp_path / "b", options, checkpoint, **arguments)
    assert resumed == unbroken
    assert (resumed_state.steps, resumed_state.bytes_sent) == (9, state.bytes_sent)
    assert any(tmp_path.glob("a/*.gradwire")) == (options == FILES)
    with kit.residuals_lost():
        assert fit(tmp_path / "c", options, checkpoint, **arguments)[0] != unbroken


@on_ranks(2)
def test_the_hook_gets_the_loss_scaler(rank, size, tmp_path):
    found = fit(tmp_path, {}, scaled=True)[1].residuals["network.0.weight"].norm()
    expected = fit(tmp_path, {})[1].residuals["network.0.weight"].norm()
    assert 0.5 < found / expected < 2


@on_ranks(2)
def test_fitting_again_and_logging(rank, size, tmp_path):
    trainer, callback = make(tmp_path, {}, max_epochs=1)
    assert pickle.loads(pickle.dumps(callback)).state is None
    trainer.fit(model := module(), kit.loader())
    logged = trainer.callback_metrics["gradwire_bytes_sent"]
    assert 0 < logged == callback.state.bytes_sent < 3 * 4 * 4192 / 15
    trainer.validate(model, kit.loader(), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    trainer.fit_loop.max_epochs = 3
    with kit.no_warning():
        trainer.fit(model, kit.loader())
    assert callback.state.steps == 6
    trainer.fit(model, kit.loader(), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert weights(model) == fit(tmp_path / "unbroken", {})[0]


@pytest.mark.parametrize("last", [True, "link"])
@on_ranks(2)
def test_files_follow_rotation_and_the_first_ranks_name(rank, size, tmp_path, last):
    saving = {"filename": "{epoch}-{rank:.0f}", "save_top_k": 1, "save_last": last}
    fit(tmp_path / "a", FILES, saving=saving, max_epochs=2)
    dist.barrier()
    folders = sorted(path.parent.name for path in tmp_path.glob("a/*.gradwire/*"))
    expected = ["epoch=1-rank=0.ckpt.gradwire"] * 2 + ["last.ckpt.gradwire"] * 2 * (last is True)
    assert folders == expected
    resumed, _ = fit(tmp_path / "b", FILES, tmp_path / "a" / "last.ckpt")
    assert resumed == fit(tmp_path / "c", FILES)[0]


@on_ranks(2)
def test_a_checkpoint_without_its_folder_is_refused(rank, size, tmp_path):
    fit(tmp_path, FILES, max_epochs=1)
    kit.once(shutil.rmtree, tmp_path / "epoch=0.ckpt.gradwire")
    with pytest.raises(gw.InputError, match=r"ckpt\.gradwire lacks .* rank 0, 1"):
        fit(tmp_path, {}, tmp_path / "epoch=0.ckpt")
    with pytest.warns(gw.GradwireWarning, match="holds no gradwire state"):
        fit(tmp_path, {"reset_residuals": True}, tmp_path / "epoch=0.ckpt")


@both_places
@on_ranks(2)
def test_checkpoints_without_residuals(rank, size, tmp_path, options):
    fit(tmp_path / "a", options, saving={"save_weights_only": True}, max_epochs=1)
    assert [path.name for path in tmp_path.glob("a/*")] == ["epoch=0.ckpt"]
    assert "gradwire" not in torch.load(tmp_path / "a" / "epoch=0.ckpt", weights_only=True)
    fit(tmp_path / "b", None, max_epochs=1)
    with pytest.warns(gw.GradwireWarning, match="holds no gradwire state"):
        assert fit(tmp_path / "c", options, tmp_path / "b" / "epoch=0.ckpt")[1].steps == 6


@on_ranks(2)
def test_a_checkpoint_on_an_exception_needs_no_exchange(rank, size, tmp_path):
    from lightning.pytorch.callbacks import OnExceptionCheckpoint

    from gradwire.torch.trainers import Compression

    trainer, _ = make(tmp_path, {}, callbacks=[OnExceptionCheckpoint(tmp_path)], max_epochs=1)
    with mock.patch.object(Compression, "gather", None), pytest.raises(ArithmeticError):
        trainer.fit(module(fail_at=2), kit.loader())
    trainer, callback = make(tmp_path / "b", {}, max_steps=2)
    trainer.fit(module(), kit.loader(), ckpt_path=tmp_path / "on_exception.ckpt")
    assert callback.state.steps == 2
    assert callback.state.residuals


@on_ranks(2)
def test_one_device_warns_and_a_misspelled_option_raises(rank, size, tmp_path):
    trainer, callback = make(tmp_path / str(rank), {}, strategy="auto", devices=1, max_epochs=1)
    with pytest.warns(gw.GradwireWarning, match="single process"):
        trainer.fit(module(), kit.loader())
    assert callback.state is None
    with pytest.raises(TypeError, match="warm_up"):
        make(tmp_path, {"warm_up": 3})


@on_ranks(2)
def start(rank, size, folder, options):
    fit(folder, options, max_epochs=1)


@on_ranks(3)
def resume_resized(rank, size, folder, options, epoch, steps):
    with pytest.warns(gw.GradwireWarning, match=f"there are now {size}"):
        _, state = fit(folder, options, folder / f"epoch={epoch}.ckpt", max_epochs=epoch + 2)
    assert state.steps == steps


@both_places
def test_another_number_of_ranks_drops_the_residuals(tmp_path, options):
    start(2, folder=tmp_path, options=options)
    resume_resized(3, folder=tmp_path, options=options, epoch=0, steps=3 + 2)
    resume_resized(2, folder=tmp_path, options=options, epoch=1, steps=3 + 2 + 3)
