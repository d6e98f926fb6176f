"""`hf-ddp sweep` on real ranks. Each calls the command as it would under torchrun."""

import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from test_sweep_file import EXAMPLE

import toys
from commands import TRAINING, UNEDITED, result_in
from hf_ddp_ext import cli
from hf_ddp_ext.search.study.storage import load_study
from toys import save_tiny

ARGS = [UNEDITED, *TRAINING, "--per_device_train_batch_size=4", "--output_dir", "out"]
EVALUATING = ["--eval_strategy=steps", "--eval_steps=2"]
RATES = "method: grid\nparameters:\n  learning_rate: {values: [0.3, 1e-2, 1e-3, 1e-4]}\n"


def command(ranks, words, count=2, code=0):
    outcome = ranks.launch(lambda rank: cli.main(words), count)
    assert outcome.results == [code] * count and outcome.codes == [0] * count, outcome.output
    return outcome.output


def sweep(ranks, text, *words, flags=(), **options):
    (ranks.folder / "sweep.yaml").write_text(text, encoding="utf-8")
    return command(ranks, ["sweep", *flags, "sweep.yaml", *(words or ARGS)], **options)


def trials(ranks, journal="out/study.log"):
    return load_study(ranks.folder / journal, "sweep").trials


def states(ranks):
    return " ".join(trial.state.name for trial in trials(ranks))


def folder(ranks, number):
    return ranks.folder / "out" / f"run-{number}" / "trainer-0"


@pytest.mark.parametrize("ranks_per_trial", [1, 2])
def test_each_trial_has_its_values_and_the_printed_command_gives_the_best_score(ranks, ranks_per_trial):
    note = "--$(touch made) `a` 'b' \"é\";"
    text = f"""
        method: grid
        metric: {{name: eval/loss}}
        parameters:
          learning_rate: {{values: [1e-2, 0.2]}}
          width: {{min: 2, max: 3}}
          note: {{value: {json.dumps(note)}}}
          tags: {{value: [a, b c]}}
          eval_strategy: {{value: no}}
    """
    output = sweep(ranks, text, flags=["--ranks-per-trial", str(ranks_per_trial)])
    found = trials(ranks)
    assert [tuple(trial.params.values()) for trial in found] == [(0.01, 2), (0.01, 3), (0.2, 2), (0.2, 3)]
    for trial in found:
        result = result_in(folder(ranks, trial.number))
        assert (result["loss"], result["width"], result["ranks"]) == (
            trial.value,
            trial.params["width"],
            ranks_per_trial,
        )
        assert (result["note"], result["tags"]) == (note, ["a", "b c"])
    best = min(found, key=lambda trial: trial.value)
    assert f"Trial {best.number} is the best" in output and f"Its folder: {folder(ranks, best.number)}" in output
    again = shlex.split(next(line for line in output.splitlines() if line.startswith("  hf-ddp run")))
    assert again[:4] == ["hf-ddp", "run", "--nproc-per-node", "2"]
    command(ranks, ["run", *again[4:]])
    assert result_in(ranks.folder / "out" / "best")["loss"] == pytest.approx(best.value, abs=1e-6)


def test_failed_trials_are_recorded_and_the_same_command_goes_on_after_a_kill(ranks):
    text = "method: grid\nparameters: {fault: {values: ['', raise, exit, kill, none]}}"
    words = [*ARGS, "--save_steps=2", "--learning_rate=0.1"]
    (ranks.folder / "sweep.yaml").write_text(text)
    assert all(ranks.launch(lambda rank: cli.main(["sweep", "sweep.yaml", *words])).codes)
    sweep(ranks, text, *words, "--ddp_hang_timeout=99")
    assert states(ranks) == "COMPLETE FAIL FAIL FAIL COMPLETE COMPLETE"
    first, raised, exited, _, resumed, _ = trials(ranks)
    assert "a planned fault" in raised.user_attrs["failure"] and "sys.exit(7)" in exited.user_attrs["failure"]
    assert resumed.params == {"fault": "kill"} and resumed.value == first.value
    assert result_in(folder(ranks, 3))["steps"] == [5, 6, 7, 8]
    assert "a change to --seed. Pass --study-name" in sweep(ranks, text, *words, "--seed=1", code=2)
    output = sweep(ranks, text, *words, "--seed=1", flags=["--allow-changes"])
    assert "may not be comparable" in output and len(trials(ranks)) == 6


def test_sigterm_prints_the_best_so_far(ranks):
    (ranks.folder / "sweep.yaml").write_text("method: grid\nparameters: {fault: {values: [none, preempt, never]}}")
    outcome = ranks.launch(lambda rank: cli.main(["sweep", "sweep.yaml", *ARGS]), 1)
    assert outcome.codes == [143] and "Trial 0 is the best" in outcome.output and "same command" in outcome.output
    assert states(ranks) == "COMPLETE FAIL WAITING"


def test_three_false_starts_end_the_sweep_and_use_nothing_up(ranks):
    text = RATES + "run_cap: 4"
    output = sweep(ranks, text, *ARGS, "--fault=raise", code=1)
    assert states(ranks) == "FAIL FAIL FAIL" and output.count("Traceback") == 1
    assert "not be comparable" not in sweep(ranks, text)
    assert [trial.params["learning_rate"] for trial in trials(ranks)[3:]] == [1e-4, 0.3, 1e-2, 1e-3]


def test_a_list_may_be_corrected_after_false_starts_and_later_ones_do_not_hide_the_best(ranks):
    text = "method: grid\nparameters: {fault: {values: [%s]}, width: {min: 1, max: 3}}"
    assert "--study-name" not in sweep(ranks, text % "exit, raise", count=1, code=1)
    sweep(ranks, text % "none, exit", flags=["--count=3"], count=1)
    output = sweep(ranks, text % "none, exit", count=1, code=1)
    assert states(ranks) == "COMPLETE COMPLETE COMPLETE FAIL FAIL FAIL"
    assert " is the best" in output and "also pass --study-name" in output


def test_count_limits_a_command_and_run_cap_and_target_limit_the_study(ranks):
    text = (
        "method: bayes\nrun_cap: 3\nparameters: {learning_rate: {distribution: log_uniform_values, min: 1e-3, max: 1}}"
    )
    for total in (2, 3):
        sweep(ranks, text, flags=["--count=2"], count=1)
        assert len({trial.params["learning_rate"] for trial in trials(ranks)}) == total
    for _ in range(2):
        sweep(ranks, RATES + "metric: {name: train/loss, target: 9}", *ARGS, "--logging_steps=4", flags=["--storage=b"])
        assert [list(trial.intermediate_values) for trial in trials(ranks, "b")] == [[4, 8]]


@pytest.mark.parametrize("ranks_per_trial", [1, 2])
def test_the_scheduler_pauses_trials_and_the_best_ends_as_it_would_alone(ranks, ranks_per_trial):
    text = "method: grid\nparameters: {learning_rate: {values: [1e-4, 1e-3, 0.2, 3e-3, 1e-2, 3e-2]}}"
    words = [*ARGS, "--max_steps=24"]
    output = sweep(ranks, text, *words, flags=["--scheduler=halving", f"--ranks-per-trial={ranks_per_trial}"])
    best = trials(ranks)[2]
    assert len(trials(ranks)) == 6 and states(ranks).count("PRUNED") >= 3 and "Trial 2 is the best" in output
    assert result_in(folder(ranks, 2))["steps"][0] > 1 and not list(ranks.folder.glob("out/**/.paused-*"))
    command(ranks, ["run", *words, "--learning_rate=0.2", "--output_dir=alone"])
    assert result_in(ranks.folder / "alone")["loss"] == pytest.approx(best.value, abs=1e-6)


def test_the_scheduler_needs_the_metric_in_its_own_evaluations(ranks):
    output = sweep(ranks, RATES + "metric: {name: eval/los}", flags=["--scheduler=halving"], code=2)
    assert "Did you mean 'eval_loss'" in output and len(trials(ranks)) == 1


def test_early_terminate_counts_loggings_of_the_metric(ranks):
    sweep(ranks, RATES + "early_terminate: {type: hyperband, min_iter: 2, eta: 2}", *ARGS, *EVALUATING)
    assert states(ranks) == "COMPLETE PRUNED PRUNED PRUNED"
    assert [trial.last_step for trial in trials(ranks)] == [8, 4, 4, 4]


@pytest.mark.parametrize(
    ("text", "words", "message", "ran"),
    [
        (
            RATES.replace("learning_rate", "learning_rat"),
            [],
            "no flag --learning_rat. Did you mean '--learning_rate'",
            0,
        ),
        (RATES + "  width: {values: [2, 2.5]}", [], "--width: invalid int value: '2.5'", 0),
        (RATES, ["--count", "2"], "no flag --count. The flags of `hf-ddp sweep` go before", 1),
        (RATES, ["--widht=3"], "no flag --widht. Did you mean '--width'", 1),
        (
            RATES + "metric: {name: eval/los}",
            [],
            "never logged the sweep's metric 'eval/los'. Did you mean 'eval_loss'",
            1,
        ),
        (
            RATES + "metric: {name: eval/los}\nearly_terminate: {type: hyperband, min_iter: 1}",
            EVALUATING,
            "has evaluated without the sweep's metric 'eval/los'. Did you mean 'eval_loss'",
            1,
        ),
    ],
    ids=["flag", "value", "our flag", "fixed flag", "metric", "metric for pruning"],
)
def test_a_mistake_gets_one_early_error(ranks, text, words, message, ran):
    output = sweep(ranks, text, *ARGS, *words, code=2)
    assert output.count(message) == 1 and "Traceback" not in output, output
    assert len(trials(ranks)) == ran if ran else not (ranks.folder / "out").exists()


def test_a_lone_file_of_settings_is_named(ranks):
    assert "only if it is the sole argument" in sweep(ranks, RATES, UNEDITED, "cfg.json", count=1, code=2)


def test_a_study_with_other_choices_and_a_file_that_is_no_study_are_refused(ranks):
    sweep(ranks, RATES, flags=["--count=1"], count=1)
    assert "Pass --study-name" in sweep(ranks, RATES.replace("0.3", "0.4"), code=2)
    assert "is not an Optuna journal" in sweep(ranks, RATES, flags=["--storage=sweep.yaml"], code=2)
    assert "does not divide" in sweep(ranks, RATES, flags=["--ranks-per-trial=3"], code=2)
    assert states(ranks) == "COMPLETE"


HOME_MADE = """
import os, random, torch, toys, transformers
from settings import options

torch.distributed.init_process_group("gloo")
with open(f"seen-{os.environ['RANK']}", "a") as file:
    print(options.rate, options.twice, random.random(), file=file)
args = transformers.TrainingArguments(**toys.DEFAULTS | {"learning_rate": options.rate, "output_dir": "own"})
for stage in range(1 + options.twice):
    trainer = transformers.Trainer(toys.Regressor(), args, train_dataset=toys.points(16))
    trainer.train()
    trainer.save_model()
trainer.predict(toys.points(5))
os.chdir("..")
torch.distributed.destroy_process_group()
raise SystemExit(0)
"""
SETTINGS = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, required=True)
parser.add_argument("--twice", action="store_true")
options = parser.parse_args()
"""


def test_a_home_made_script_starts_afresh_in_each_trial(ranks):
    (ranks.folder / "train.py").write_text(HOME_MADE)
    (ranks.folder / "settings.py").write_text(SETTINGS)
    (ranks.folder / "sweep.yaml").write_text(
        "program: train.py\nmethod: grid\nmetric: {name: test/loss}\n"
        "parameters: {rate: {values: [0.1, 0.2]}, twice: {values: [false, true]}}"
    )

    def body(rank):
        finished = []
        sys.modules["wandb"] = SimpleNamespace(
            run=SimpleNamespace(finish=lambda: finished.append(1)), __spec__=sys.__spec__
        )
        return cli.main(["sweep", "sweep.yaml"]), len(finished)

    assert ranks.agreed(body) == (0, 5)
    assert len({trial.value for trial in trials(ranks, "trainer_output/study.log")} - {None}) == 2
    seen = [line.split() for line in (ranks.folder / "seen-0").read_text().splitlines()]
    assert [line[:2] for line in seen] == [["0.1", "False"], ["0.1", "True"], ["0.2", "False"], ["0.2", "True"]]
    assert len({line[2] for line in seen}) == 1
    saved = [path.parent.relative_to(ranks.folder / "own") for path in ranks.folder.glob("own/**/*.safetensors")]
    assert len(saved) == 6 and Path("run-3/trainer-1") in saved


PLAIN = """
import argparse, logging, multiprocessing, os, toys, transformers

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
parser.add_argument("--output_dir")
options = parser.parse_args()
multiprocessing.set_start_method("spawn")
os.makedirs(folder := f"{options.output_dir}-plain")
logging.basicConfig(filename=f"{folder}/log", format="%(message)s")
args = transformers.TrainingArguments(**toys.DEFAULTS | {"learning_rate": options.rate, "output_dir": folder})
trainer = transformers.Trainer(toys.Regressor(), args, train_dataset=toys.points(16), eval_dataset=toys.points(5))
trainer.train()
trainer.evaluate()
trainer.save_model()
if trainer.is_local_process_zero() and trainer.accelerator.is_local_main_process:
    logging.warning(f"rank {os.environ['LOCAL_RANK']} had {options.rate}")
"""


def test_each_trial_of_each_group_is_like_a_job_of_its_own(ranks):
    (ranks.folder / "train.py").write_text(PLAIN)
    text = "method: grid\nmetric: {name: runtime}\nparameters: {rate: {values: [0.1, 0.2, 0.3, 0.4]}}"
    output = sweep(ranks, text, "train.py", "--output_dir=out", flags=["--ranks-per-trial=1"])
    logs = [Path(f"{folder(ranks, number)}-plain", "log").read_text().split() for number in range(4)]
    assert [log[-1:] for log in logs] == [["0.1"], ["0.2"], ["0.3"], ["0.4"]] and {log[-3] for log in logs} == {
        "0",
        "1",
    }
    (named,) = [line.removeprefix("Its folder: ") for line in output.splitlines() if line.startswith("Its folder")]
    assert Path(named, "model.safetensors").exists() and "with eval_runtime = " in output


def test_a_script_that_parses_its_flags_only_once_is_refused(ranks):
    (ranks.folder / "library").mkdir()
    (ranks.folder / "library" / "settings.py").write_text(SETTINGS)
    (ranks.folder / "train.py").write_text("import sys\nsys.path.append('library')\n" + HOME_MADE)
    text = "method: grid\nmetric: {name: test/loss}\nparameters: {rate: {values: [0.1, 0.2]}}"
    assert "only the first time" in sweep(ranks, text, "train.py", code=2)


def test_a_script_without_argparse_and_two_trainings_in_its_folder(ranks):
    (ranks.folder / "train.py").write_text(
        "import sys, toys, transformers\n"
        "given = dict(word.split('=') for word in sys.argv[1:])\n"
        "changes = {'learning_rate': float(given['optim.rate']), 'output_dir': given['output_dir']}\n"
        "args = transformers.TrainingArguments(**toys.DEFAULTS | toys.KEEPING_BEST | changes)\n"
        "for stage in range(2):\n"
        "    data = {'train_dataset': toys.points(16), 'eval_dataset': toys.points(5)}\n"
        "    transformers.Trainer(toys.Regressor(), args, **data).train()\n"
    )
    text = """
        method: grid
        command: ["${env}", python3, train.py, output_dir=out, "${args_no_hyphens}"]
        parameters: {optim: {parameters: {rate: {values: [0.1, 0.2]}}}}
    """
    (ranks.folder / "sweep.yaml").write_text(text)
    assert "could not be checked" in command(ranks, ["sweep", "sweep.yaml"])
    assert len({trial.value for trial in trials(ranks)}) == 2
    assert sorted(path.parent.name for path in ranks.folder.glob("out/run-1/*/checkpoint-6")) == [
        "trainer-0",
        "trainer-1",
    ]


def test_the_summarization_example_has_a_sweep(ranks):
    model = save_tiny(toys.translator(), ranks.folder / "tiny")
    words = [f"--model_name_or_path={model}", "--max_target_length=4", "--max_train_samples=8", "--max_eval_samples=2"]
    command(
        ranks, ["sweep", "--count=2", EXAMPLE, *words, "--num_train_epochs=1", "--report_to=none", "--output_dir=out"]
    )
    first = trials(ranks)[0]
    assert len(trials(ranks)) == 2 and "FAIL" not in states(ranks)
    assert first.value == json.loads((folder(ranks, 0) / "eval_results.json").read_text())["eval_rougeL"]
