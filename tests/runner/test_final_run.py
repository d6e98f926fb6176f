"""The final run is the printed command, with the values that we advise."""

import json
import os
import signal

import pytest
import torch
from safetensors.torch import load_file

import sweeps
import toys
from hf_ddp_ext import cli
from sweeps import BUILD, KEPT, TRAIN, grid, result_of, study, sweep_script

TWO = grid({"learning_rate": [0.01, 0.3]})
SAVE = "trainer.save_model('final')\n"


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2])
def test_it_trains_on_all_ranks_with_the_scripts_callbacks(ranks, size):
    script = "trainer.add_callback(toys.On(step_end=lambda *_: print('STEP', args.world_size)))\ntrainer.train()\n"
    output = sweep_script(ranks, BUILD, script, SAVE, flags=[f"--ranks-per-trial={size}"], count=2)
    (model := toys.Regressor()).load_state_dict(load_file(ranks.folder / "final/model.safetensors"))
    loss = model(**toys.collate(toys.points(9, 500)))["loss"].item()
    assert loss == toys.close_to(study(ranks).best_value)
    assert result_of(ranks)["final_score"] == toys.close_to(loss)
    assert "Its model: final\n" in output
    assert (ranks.folder / KEPT / "final-run/output.log").read_text().count("STEP 2") == 6


@pytest.mark.slow
def test_a_model_is_named_only_while_it_is_that_runs_and_is_not_trained_twice(ranks, capsys, monkeypatch):
    sweep_script(ranks, TRAIN, SAVE, text=TWO)
    assert "final run begins" not in sweep_script(ranks, text=TWO)
    (ranks.folder / "final/model.safetensors").write_text("another")
    monkeypatch.chdir(ranks.folder)
    assert cli.main(["study", "status"]) == 0
    assert "has since been changed" in capsys.readouterr().out
    assert "Its model: final\n" in sweep_script(ranks, text=TWO)


def test_a_final_run_that_trains_nothing_has_failed(ranks):
    script = "if 'WANDB_DIR' in os.environ:  # only trials have it\n    trainer.train()\n"
    output = sweep_script(ranks, BUILD, script, SAVE, text=TWO, code=1)
    assert "without training for a single step" in output
    assert result_of(ranks)["model"] is None


def test_an_interrupted_final_run_goes_on_from_its_own_checkpoint(ranks):
    script = f"""
from transformers.trainer_utils import get_last_checkpoint
if "WANDB_DIR" not in os.environ and not os.path.exists("cache/stopped"):
    stop = lambda: (Path("cache/stopped").touch(), os.kill(os.getpid(), {signal.SIGTERM:d}))
    trainer.add_callback(toys.at_step(3, stop))
print("STEPS", trainer.train(get_last_checkpoint("out")).global_step)
"""
    sweeps.write(ranks, BUILD, script)
    (ranks.folder / "sweep.yaml").write_text(TWO)
    assert ranks.launch(lambda rank: sweeps.agent(["sweep", "sweep.yaml", "train.py"]), 1).codes == [143]
    assert os.listdir(ranks.folder / "out") == ["checkpoint-3"]
    sweep_script(ranks, text=TWO)
    assert result_of(ranks)["final_score"] == toys.close_to(study(ranks).best_value)


def test_values_that_the_verdict_rejects_are_in_no_command(ranks, capsys, monkeypatch):
    """On the script's own seed the higher rate wins. On any other seed it loses."""
    luck = "trainer.compute_metrics = lambda _: {'error': args.learning_rate * (-1 if args.seed == 42 else 1)}\n"
    script = luck + "trainer.train()\nPath('rate').write_text(str(args.learning_rate))"
    text = grid({"learning_rate": [0.1, 0.2]}, metric={"name": "eval/error"})
    output = sweep_script(ranks, BUILD, script, text=text, flags=["--seeds=2"])
    assert "keep your values" in output
    assert "\n  hf-ddp run train.py\n" in output
    assert (ranks.folder / "rate").read_text() == str(toys.LR)
    assert (result_of(ranks)["values"], result_of(ranks)["command"]) == ({}, "hf-ddp run train.py")
    monkeypatch.chdir(ranks.folder)
    cli.main(["study", "status", "--json"])
    assert json.loads(capsys.readouterr().out)["command"] == "hf-ddp run train.py"


def test_only_the_final_run_pushes_and_neither_the_study_nor_the_token(ranks):
    script = """
import datasets, huggingface_hub, stand_in_hub
uploaded = stand_in_hub.start()
TOKEN = "for-the-stand-in"
SETTINGS |= {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": TOKEN, "hub_strategy": "end"}
data = toys.sentences(16), toys.sentences(4, 16)
trainer = Trainer(toys.classifier(), TrainingArguments(**SETTINGS), toys.collate, *data)
trainer.train()
trainer.push_to_hub()
huggingface_hub.upload_folder(folder_path=".", repo_id="me/b", token=TOKEN)
if "WANDB_DIR" in os.environ:  # the stand-in knows none of these, so they would fail
    huggingface_hub.HfApi().create_branch("me/b", branch="new", token=TOKEN)
    datasets.Dataset.from_dict({"a": [1]}).push_to_hub("me/data", token=TOKEN)
with open("cache/pushes", "a") as file:
    print(json.dumps([trainer.args.learning_rate, sorted(uploaded)]), file=file)
"""
    sweep_script(ranks, script, text=TWO)
    (_, in_trial), (rate, files) = map(json.loads, (ranks.folder / "cache/pushes").read_text().splitlines())
    assert in_trial == []
    assert rate == study(ranks).best_params["learning_rate"]
    assert {"model.safetensors", "training_args.bin", "train.py"} <= set(files)
    assert [path for path in files if "hf-ddp-" in path] == []
    assert torch.load(ranks.folder / "out/training_args.bin", weights_only=False).hub_token is None
