"""`compress_trainer` under the real Trainer, with a tiny GPT-2."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import trainer_kit as kit
from trainer_kit import CODEC, on_ranks, weights

import gradwire as gw

TOKENS = torch.randint(64, (24, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def gpt(lora=False):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    if lora:
        from peft import LoraConfig, get_peft_model

        return get_peft_model(model, LoraConfig(r=16, fan_in_fan_out=True, task_type="CAUSAL_LM"))
    return model


def plain(folder, lora=False, model_init=None, **arguments):
    kit.as_launched()
    from transformers import Trainer, TrainingArguments

    defaults = {
        **{"use_cpu": True, "report_to": "none", "disable_tqdm": True, "learning_rate": 1e-2},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        **{"max_steps": 5, "save_steps": 2, "logging_steps": 1},
    }
    args = TrainingArguments(str(folder), **defaults | arguments)
    model = None if model_init else gpt(lora)
    return Trainer(model, args, train_dataset=DATA, eval_dataset=DATA[:4], model_init=model_init)


def compressed(folder, options=None, scaled=False, **arguments):
    from gradwire.torch.huggingface import compress_trainer

    trainer = plain(folder, **arguments)
    if scaled:
        # accelerate makes a scaler only on a GPU.
        trainer.accelerator.scaler = kit.scaler()
    return trainer, compress_trainer(trainer, CODEC, **options or {})


def train(folder, resume=None, **arguments):
    trainer, callback = compressed(folder, **arguments)
    trainer.train(resume and str(resume))
    dist.barrier()
    return weights(trainer.model), callback.state


@pytest.mark.parametrize(
    "arguments",
    [
        {"eval_strategy": "steps", "eval_steps": 1, "options": {"warmup_steps": 1}},
        {"lora": True, "bf16": True},
        {"scaled": True, "options": {"strategy": "sharded"}},
    ],
    ids=["evaluating", "lora-bf16", "scaled-sharded"],
)
@on_ranks(2)
def test_a_resumed_run_is_identical_only_with_its_residuals(rank, size, tmp_path, arguments):
    checkpoint = tmp_path / "a" / "checkpoint-2"
    with kit.no_warning():
        unbroken, state = train(tmp_path / "a", **arguments)
        resumed, resumed_state = train(tmp_path / "b", checkpoint, **arguments)
    assert resumed == unbroken
    assert (resumed_state.steps, resumed_state.bytes_sent) == (5, state.bytes_sent)
    assert all("lora" in name for name in state.residuals) == ("lora" in arguments)
    with kit.residuals_lost():
        assert train(tmp_path / "c", checkpoint, **arguments)[0] != unbroken


@on_ranks(2)
def test_the_loss_scale_changes_no_bit(rank, size, tmp_path):
    arguments = {"save_strategy": "no", "max_grad_norm": 0}
    assert train(tmp_path, scaled=True, **arguments)[0] == train(tmp_path, **arguments)[0]


@on_ranks(2)
def test_bytes_reach_the_logs_and_earlier_callbacks(rank, size, tmp_path):
    from transformers import TrainerCallback

    from gradwire.torch.huggingface import compress_trainer

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            reported.append(logs.get("gradwire_bytes_sent"))

    reported, trainer = [], plain(tmp_path, save_strategy="no")
    trainer.add_callback(Reporter)
    callback = compress_trainer(trainer, CODEC)
    trainer.train()
    assert reported == [entry["gradwire_bytes_sent"] for entry in trainer.state.log_history]
    assert 0 < reported[0] < reported[-1] == callback.state.bytes_sent
    assert reported[0] < 4 * trainer.model.num_parameters() / 15
    with pytest.raises(gw.InputError, match="already"):
        compress_trainer(trainer)


@on_ranks(2)
def test_training_again(rank, size, tmp_path):
    trainer, callback = compressed(tmp_path / "a")
    trainer.train()
    first = weights(trainer.model)
    trainer.evaluate()
    trainer.train(str(tmp_path / "a" / "checkpoint-2"))
    assert (weights(trainer.model), callback.state.steps) == (first, 5)
    trainer.train()
    assert callback.state.steps == 10

    trainer, callback = compressed(tmp_path / "b", model_init=lambda: gpt(), save_strategy="no")
    trainer.train()
    first = weights(trainer.model)
    trainer.train()
    assert (weights(trainer.model), callback.state.steps) == (first, 5)


@on_ranks(2)
def test_evaluating_first_never_leaves_training_uncompressed(rank, size, tmp_path):
    assert train(tmp_path, eval_on_start=True, save_strategy="no")[1].steps == 5
    trainer, callback = compressed(tmp_path, save_strategy="no")
    trainer.evaluate()
    try:
        trainer.train()
    except gw.InputError as error:
        # With accelerate 1.16, the Trainer would go on without DDP.
        assert "eval_on_start" in str(error)
        assert trainer.model_wrapped is trainer.model
    else:
        assert callback.state.steps == 5


@on_ranks(2)
def test_a_device_encoder_resumes(rank, size, tmp_path):
    from gradwire.torch.huggingface import compress_trainer

    def run(name, resume=None, **options):
        trainer = plain(tmp_path / name)
        callback = compress_trainer(trainer, "topk(ratio=0.1)", on_device=True, **options)
        trainer.train(resume)
        assert callback.state.steps == 5
        return weights(trainer.model)

    unbroken, checkpoint = run("a"), str(tmp_path / "a" / "checkpoint-2")
    assert run("b", checkpoint) == unbroken
    assert run("c", checkpoint, reset_residuals=True) != unbroken


@on_ranks(2)
def test_a_failed_save_on_one_rank_deletes_no_older_checkpoint(rank, size, tmp_path):
    from transformers import TrainerCallback

    unbroken, _ = train(tmp_path / "a", save_total_limit=1)
    assert [path.parent.name for path in tmp_path.glob("a/*/gradwire*")] == ["checkpoint-5"] * 2

    blocked = tmp_path / "b" / "checkpoint-4" / "gradwire_rank1.pt"

    class Blocker(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 4:
                kit.once(lambda: blocked.mkdir(parents=True))

    trainer, _ = compressed(tmp_path / "b", save_total_limit=1)
    trainer.add_callback(Blocker)
    with pytest.raises(gw.GradwireError, match="rank 1"):
        trainer.train()
    assert not list(blocked.parent.glob("*.partial"))
    assert train(tmp_path / "c", tmp_path / "b" / "checkpoint-2")[0] == unbroken


@on_ranks(2)
def test_a_checkpoint_without_residuals_warns(rank, size, tmp_path):
    plain(tmp_path / "plain", max_steps=2).train()
    train(tmp_path / "model", max_steps=2, save_only_model=True)
    assert not list(tmp_path.glob("*/*/gradwire*"))
    for name in ("plain", "model"):
        with pytest.warns(gw.GradwireWarning, match="holds no gradwire state"):
            assert train(tmp_path / "on", tmp_path / name / "checkpoint-2")[1].steps == 3


@on_ranks(2)
def test_an_incomplete_checkpoint_is_refused_on_every_rank(rank, size, tmp_path):
    train(tmp_path / "a")
    train(tmp_path / "other", max_steps=2)
    other = (tmp_path / "other" / "checkpoint-2" / "gradwire_rank1.pt").read_bytes()
    faults = {
        "lacks gradwire's state for rank 1": lambda path: path.unlink(),
        "is damaged": lambda path: path.write_bytes(path.read_bytes()[:999]),
        "mixes": lambda path: path.write_bytes(other),
        "something else": lambda path: torch.save({"w": 1}, path),
    }
    for number, (cause, spoil) in enumerate(faults.items()):
        folder = kit.copied(tmp_path / "a" / "checkpoint-2", f"copy{number}")
        kit.once(spoil, folder / "gradwire_rank1.pt")
        with pytest.raises(gw.InputError, match=f"{cause}.*reset_residuals=True"):
            train(tmp_path / "b", folder)
        options = {"reset_residuals": True}
        assert train(tmp_path / "b", folder, options=options, save_strategy="no")[1].steps == 5


@on_ranks(2)
def start(rank, size, folder):
    train(folder, max_steps=2)


@on_ranks(3)
def resume_resized(rank, size, folder, step):
    with pytest.warns(gw.GradwireWarning, match=f"there are now {size}"):
        _, state = train(folder, folder / f"checkpoint-{step}", max_steps=step + 2)
    assert state.steps == step + 2


def test_another_number_of_ranks_drops_the_residuals(tmp_path):
    start(2, folder=tmp_path)
    resume_resized(3, folder=tmp_path, step=2)
    resume_resized(2, folder=tmp_path, step=4)


def test_a_missing_framework_is_named():
    program = """
import sys, pytest, gradwire.torch
assert not {"transformers", "lightning", "accelerate"} & set(sys.modules)
sys.modules.update(transformers=None, lightning=None)
for module, package in [("huggingface", "transformers"), ("lightning", "lightning")]:
    with pytest.raises(ImportError, match=f"pip install {package}"):
        __import__(f"gradwire.torch.{module}")
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)
