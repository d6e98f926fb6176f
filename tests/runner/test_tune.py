"""`hf-ddp tune` on scripts that have no flags, and on rates that are far off."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

import sweeps
import toys
from hf_ddp_ext.search.study import results
from hf_ddp_ext.search.study.records import StudyRecord
from sweeps import BUILD, command

TUTORIALS = sorted(Path(__file__).with_name("tutorials").glob("*.py"), key=lambda path: "plain" not in path.name)
COUNTED = """
SETTINGS |= {"max_steps": 32, "learning_rate": %r}
%s
if trainer.is_world_process_zero():
    trainer.add_callback(toys.On(step_end=lambda *_: open("steps.log", "a").write(".")))
trainer.train()
Path("result.json").write_text(json.dumps([args.learning_rate, trainer.evaluate()["eval_loss"]]))
"""


def tune(ranks, *flags, count=1, **options):
    output = command(ranks, ["tune", "--storage=study.log", *flags, "train.py"], count, **options)
    return output, sweeps.study(ranks, "study.log", "tune")


def cost(ranks):
    return len((ranks.folder / "steps.log").read_text()) / 32


@pytest.mark.sampled
@pytest.mark.parametrize("script", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorials_script_is_tuned_unedited(ranks, script):
    folder, draw = ranks.folder, random.Random(0)
    for name, build in (("bert", toys.classifier), ("llama", toys.language_model), ("t5", toys.translator)):
        toys.save_tiny(build(), folder / f"tiny-{name}")
    words = [draw.sample(["the", "door", "up", "at", "my", "play"], 3) for _ in range(64)]
    rows = [f"{' '.join(each)} lights {['on', 'off'][n % 2]},{n % 2}\n" for n, each in enumerate(words)]
    (folder / "requests.csv").write_text("text,label\n" + "".join(rows))
    training = {"output_dir": "mlm", "learning_rate": 0.001, "max_steps": 8, "report_to": "none"}
    (folder / "settings.yaml").write_text(json.dumps({"model": "tiny-bert", "training": training}))
    shutil.copy(script, folder / "train.py")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    output, study = tune(ranks, "--budget=6", env=env, deadline=300)
    assert len({trial.value for trial in study.trials} - {None}) == 2, output
    assert results.verdict_of(study) and StudyRecord.of(study).model[1] == "final" and os.listdir(folder / "final")


@pytest.mark.sampled
@pytest.mark.parametrize(("rate", "count"), [(0.002, 1), (20.0, 1), (0.002, 2)])
def test_a_rate_that_is_100_times_off_is_mended_within_the_budget(ranks, rate, count):
    sweeps.write(ranks, COUNTED % (rate, BUILD))
    output, study = tune(ranks, "--ranks-per-trial=1", count=count)
    verdict = results.verdict_of(study)
    assert verdict["outcome"] == "better" and verdict["sentence"] in output and cost(ranks) <= 12
    kept, loss = json.loads((ranks.folder / "result.json").read_text())
    assert 0.03 < kept < 0.7 and (kept, loss) == (study.best_params["learning_rate"], toys.close_to(study.best_value))
    spent = cost(ranks)
    assert verdict["sentence"] in tune(ranks, "--ranks-per-trial=1", count=count)[0] and cost(ranks) == spent
    further = output.partition("To search further: hf-ddp sweep ")[2].strip()
    assert "hf-ddp run" in command(ranks, ["sweep", "--dry-run", further], 1)


def test_the_files_stay_the_baselines_unless_the_winner_proves_better(ranks):
    """On the script's own seed the higher rate wins. On any other seed all rates are alike."""
    luck = "trainer.compute_metrics = lambda _: {'error': 1 - args.learning_rate if args.seed == 42 else args.seed % 7}"
    sweeps.write(ranks, COUNTED % (0.01, BUILD + luck))
    output, study = tune(ranks, "--metric=eval_error", "--budget=6")
    assert study.best_params == {"learning_rate": 0.03} and results.verdict_of(study)["outcome"] == "no_difference"
    assert json.loads((ranks.folder / "result.json").read_text())[0] == 0.01 and "keep your values" in output


@pytest.mark.slow
def test_a_larger_budget_goes_on_to_other_values(ranks):
    sweeps.write(ranks, "SETTINGS['lr_scheduler_type'] = 'linear'", COUNTED % (0.2, BUILD))
    _, study = tune(ranks, "--budget=16")
    assert {"warmup_steps", "weight_decay"} < {name for each in study.trials for name in each.params}
    assert cost(ranks) <= 16


@pytest.mark.slow
def test_a_verdicts_seeds_change_the_order_but_not_the_split(ranks):
    script = """
import random
rows = random.sample(toys.points(60), 60)
seen = []
model = toys.Regressor(spy=lambda hidden, row: hidden.requires_grad and seen.extend(row.tolist()))
Trainer(model, TrainingArguments(**SETTINGS), train_dataset=rows[:24], eval_dataset=rows[24:]).train()
print("ROWS", json.dumps(seen[:24]))
"""
    sweeps.sweep_script(ranks, script, flags=["--seeds=2"])
    logs = [path.read_text() for path in ranks.folder.glob("out/run-*-seed-*/output.log")]
    orders = [tuple(json.loads(log.partition("ROWS")[2])) for log in logs]
    assert len(orders) == 4 and len(set(orders)) == 2 and len(set(map(frozenset, orders))) == 1
