"""A sweep's winner is the right one, and the script's files are the winner's."""

import json

import pytest
from safetensors.torch import load_file

import toys
from sweeps import BUILD, RATES, TRAIN, grid, states, study, sweep_script, trials

OPPOSITE = "opposite = [row | {'labels': -row['labels']} for row in toys.points(9, 900)]\n"
WITHOUT_DATA = TRAIN.replace(", eval_dataset=toys.points(9, 500)", "")


@pytest.mark.sampled
@pytest.mark.parametrize(
    "script",
    [
        TRAIN + "trainer.evaluate()\ntrainer.evaluate(opposite)",
        TRAIN + "trainer.predict(opposite, metric_key_prefix='eval')",
        WITHOUT_DATA + "trainer.evaluate(toys.points(9, 500))\ntrainer.evaluate(opposite)",
    ],
    ids=["test set last", "only the test set", "no eval_dataset"],
)
def test_only_the_validation_data_chooses(ranks, script):
    sweep_script(ranks, OPPOSITE, script)
    assert study(ranks).best_params == {"learning_rate": 0.3}


def test_another_evaluation_counts_if_the_metric_names_it(ranks):
    sweep_script(ranks, OPPOSITE, TRAIN, "trainer.predict(opposite)", text=grid(RATES, metric={"name": "test/loss"}))
    assert study(ranks).best_params == {"learning_rate": 1e-4}


def test_a_trial_is_scored_on_the_model_that_it_keeps(ranks):
    script = TRAIN.replace("toys.points(9, 500)", "opposite") + "print('KEPT', trainer.state.best_metric)"
    sweep_script(ranks, OPPOSITE, "SETTINGS |= toys.KEEPING_BEST", script, text=grid({"learning_rate": [0.1, 0.2]}))
    first = trials(ranks)[0]
    assert f"KEPT {first.value}" in (ranks.folder / "out/run-0/output.log").read_text()
    assert first.value < first.intermediate_values[6]


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2])
def test_fixed_paths_are_the_winners_without_another_training(ranks, size):
    script = """
trainer.add_callback(toys.On(step_end=lambda *_: print("STEP")))
trainer.train()
trainer.save_model("final")
if trainer.is_world_process_zero():
    Path("results.json").write_text(json.dumps(trainer.state.global_step))
    assert json.loads(Path("results.json").read_text()) == 6
"""
    output = sweep_script(ranks, BUILD, script, flags=[f"--ranks-per-trial={size}"], count=2)
    (model := toys.Regressor()).load_state_dict(load_file(ranks.folder / "final/model.safetensors"))
    assert model(**toys.collate(toys.points(9, 500)))["loss"].item() == toys.close_to(study(ranks).best_value)
    assert "Its model: final" in output and "STEP" not in (ranks.folder / "out/run-1/output.final.log").read_text()


@pytest.mark.sampled
@pytest.mark.parametrize("path", ["OUT", "f'{OUT}/checkpoint-6'"])
def test_a_script_finds_its_own_model_in_the_folder_that_it_names(ranks, path):
    script = f"""
from transformers import AutoModelForSequenceClassification
OUT = "out"
args = TrainingArguments(**SETTINGS | {{"output_dir": OUT, "save_strategy": "steps"}})
trainer = Trainer(toys.classifier(), args, toys.collate, toys.sentences(16), toys.sentences(4))
trainer.train()
trainer.save_model()
path = {path}
assert toys.weights(AutoModelForSequenceClassification.from_pretrained(path)) == toys.weights(trainer.model)
"""
    sweep_script(ranks, script, flags=["--ranks-per-trial=1"], count=2)
    assert states(ranks) == "COMPLETE COMPLETE COMPLETE" and not (ranks.folder / "out/checkpoint-6").is_symlink()


def test_a_trial_is_not_scored_on_what_another_wrote(ranks):
    script = """
if os.path.exists("model.pt"):
    trainer.model.load_state_dict(torch.load("model.pt"))
trainer.train()
torch.save(trainer.model.state_dict(), "model.pt")
"""
    assert "model.pt, which another trial has written" in sweep_script(ranks, BUILD, script, code=2)
    assert states(ranks).count("COMPLETE") == 1


def test_a_cache_is_shared_and_an_unseeded_split_is_the_same_in_all_trials(ranks):
    script = """
import random, numpy, datasets
if not os.path.exists("rows.json"):
    Path("rows.json").write_text(json.dumps(list(range(40))))
rows = json.loads(Path("rows.json").read_text())
split = datasets.Dataset.from_dict({"n": rows}).train_test_split(0.2)["test"]["n"]
print("SPLIT", list(split), random.sample(rows, 3), numpy.random.permutation(rows)[:3], torch.randperm(40)[:3], "END")
"""
    output = sweep_script(ranks, script, TRAIN)
    logs = [path.read_text() for path in ranks.folder.glob("out/run-*/output*.log")]
    assert len(logs) == 4 and len({log.split("SPLIT")[1].split("END")[0] for log in logs}) == 1
    assert "score will differ" in output


def test_identical_weights_have_no_winner_but_a_tie_in_accuracy_has(ranks):
    ignoring = "trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.01)\ntrainer.train()"
    output = sweep_script(ranks, BUILD, ignoring, code=2)
    assert "learning_rate" in output and "Best:" not in output
    tie = "trainer.compute_metrics = lambda outputs: {'accuracy': 0.5}\ntrainer.train()"
    text = grid(RATES, name="tie", metric={"name": "eval/accuracy"})
    assert "The scores show no effect of learning_rate" in sweep_script(ranks, BUILD, tie, text=text)
    assert study(ranks, name="tie").direction.name == "MAXIMIZE"


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("data.csv", "1,2", "1,3"), ("helper.py", "A = 1", "A = 22"), ("config.yaml", "a: 1", "a: 2")],
)
def test_an_edit_is_noticed_before_the_study_goes_on(ranks, name, before, after):
    for each in ("data.csv", "helper.py", "config.yaml"):
        (ranks.folder / each).write_text(before if each == name else "")
    script = "import helper\nPath('data.csv').read_text(), Path('config.yaml').read_text()"
    sweep_script(ranks, script, TRAIN, flags=["--count=1"])
    sweep_script(ranks, "# A comment.\n", script, TRAIN, flags=["--count=1"])
    (ranks.folder / name).write_text(after)
    assert f"a change to {name}" in sweep_script(ranks, code=2) and len(trials(ranks)) == 2


def test_only_the_winner_is_pushed(ranks):
    script = """
import huggingface_hub, stand_in_hub
uploaded = stand_in_hub.start()
SETTINGS |= {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": "for-the-stand-in", "hub_strategy": "end"}
trainer = Trainer(toys.classifier(), TrainingArguments(**SETTINGS), toys.collate, toys.sentences(16), toys.sentences(4))
trainer.train()
trainer.push_to_hub()
huggingface_hub.upload_file(path_or_fileobj=b"a", path_in_repo="notes", repo_id="me/b", token="for-the-stand-in")
with open("pushes.log", "a") as file:
    print(json.dumps([trainer.args.learning_rate, sorted(uploaded)]), file=file)
"""
    sweep_script(ranks, script)
    *during, (rate, files) = map(json.loads, (ranks.folder / "pushes.log").read_text().splitlines())
    assert [paths for _, paths in during] == [[], [], []] and rate == study(ranks).best_params["learning_rate"]
    assert {"model.safetensors", "notes"} <= set(files) and not [
        path for path in files if path.startswith(("run-", "study"))
    ]
