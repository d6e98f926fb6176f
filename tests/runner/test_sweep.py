"""`hf-ddp sweep` on real ranks. Each calls the command as it would under torchrun."""

import json
import shlex
import shutil

import pytest
from test_sweep_file import EXAMPLE

import toys
from commands import result_in
from sweeps import ARGS, KEPT, TRAIN, agent, command, folder, grid, log_of, states, sweep, sweep_script, trials
from toys import close_to, save_tiny

EVALUATING = ["--eval_strategy=steps", "--eval_steps=2"]
RATES = "method: grid\nparameters:\n  learning_rate: {values: [0.3, 1e-2, 1e-3, 1e-4]}\n"


@pytest.mark.sampled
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
    first = result_in(folder(ranks, 0) / ("trainer-0" if ranks_per_trial == 1 else "files/out"))
    assert (first["loss"], first["width"], first["ranks"]) == (close_to(found[0].value), 2, ranks_per_trial)
    assert (first["note"], first["tags"]) == (note, ["a", "b c"])
    best = min(found, key=lambda trial: trial.value)
    assert f"Best: trial {best.number} " in output
    assert "Its model: out\n" in output
    final = result_in(ranks.folder / "out")
    assert (final["loss"], final["ranks"]) == (close_to(best.value), 2)
    again = shlex.split(next(line for line in output.splitlines() if line.startswith("  hf-ddp run")))
    assert again[:4] == ["hf-ddp", "run", "--nproc-per-node", "2"]
    shutil.rmtree(ranks.folder / "out")
    command(ranks, ["run", *again[4:]])
    assert result_in(ranks.folder / "out") == final


@pytest.mark.slow
def test_a_failure_costs_one_trial_and_other_flags_are_not_mixed_into_the_study(ranks):
    text = grid({"fault": ["", "raise", "exit", "kill"], "width": [6]})
    output = sweep(ranks, text, flags=["--count=4", "--no-final-run"])
    assert states(ranks) == "COMPLETE FAIL FAIL FAIL"
    assert (ranks.folder / "cache/killed").exists()
    causes = [trial.user_attrs["failure"] for trial in trials(ranks)[1:]]
    assert "a planned fault" in causes[0] and "sys.exit(7)" in causes[1] and "Rank 1" in causes[2]
    assert "| ArithmeticError: a planned fault" in output
    assert "a change to --seed. Pass --study-name" in sweep(ranks, text, *ARGS, "--seed=1", code=2)
    assert "may not be comparable" in sweep(ranks, text, *ARGS, "--seed=1", flags=["--allow-changes"])


def test_sigterm_prints_the_best_so_far(ranks):
    (ranks.folder / "sweep.yaml").write_text("method: grid\nparameters: {fault: {values: [none, preempt, never]}}")
    outcome = ranks.launch(lambda rank: agent(["sweep", "sweep.yaml", *ARGS]), 1)
    assert outcome.codes == [143] and "Best: trial 0" in outcome.output and "same command" in outcome.output
    assert states(ranks) == "COMPLETE FAIL WAITING"


@pytest.mark.slow
def test_three_false_starts_end_the_sweep_and_use_nothing_up(ranks):
    text = RATES + "run_cap: 4"
    output = sweep(ranks, text, *ARGS, "--fault=raise", code=1)
    assert states(ranks) == "FAIL FAIL FAIL" and output.count("| ArithmeticError: a planned fault") == 3
    assert "not be comparable" not in sweep(ranks, text)
    assert [trial.params["learning_rate"] for trial in trials(ranks)[3:]] == [1e-4, 0.3, 1e-2, 1e-3]


@pytest.mark.slow
def test_a_list_may_be_corrected_after_false_starts_and_later_ones_do_not_hide_the_best(ranks):
    text = "method: grid\nparameters: {fault: {values: [%s]}, width: {min: 1, max: 3}}"
    assert "--study-name" not in sweep(ranks, text % "exit, raise", count=1, code=1)
    sweep(ranks, text % "none, exit", flags=["--count=3", "--no-final-run"], count=1)
    output = sweep(ranks, text % "none, exit", count=1, code=1)
    assert states(ranks) == "COMPLETE COMPLETE COMPLETE FAIL FAIL FAIL"
    assert "Best: trial" in output and "also pass --study-name" in output


@pytest.mark.slow
def test_count_limits_a_command_and_run_cap_and_target_limit_the_study(ranks):
    text = (
        "method: bayes\nrun_cap: 3\nparameters: {learning_rate: {distribution: log_uniform_values, min: 1e-3, max: 1}}"
    )
    for total in (2, 3):
        sweep(ranks, text, flags=["--count=2", "--no-final-run"], count=1)
        assert len({trial.params["learning_rate"] for trial in trials(ranks)}) == total
    assert "run_cap of 3 has been reached" in sweep(ranks, text, flags=["--count=2", "--no-final-run"], count=1)
    for _ in range(2):
        sweep(
            ranks,
            RATES + "metric: {name: train/loss, target: 9}",
            *ARGS,
            "--logging_steps=4",
            flags=["--storage=b", "--no-final-run"],
        )
        assert [list(trial.intermediate_values) for trial in trials(ranks, "b")] == [[4, 8]]


@pytest.mark.sampled
@pytest.mark.parametrize("ranks_per_trial", [1, 2])
def test_the_scheduler_pauses_trials_and_the_best_ends_as_it_would_alone(ranks, ranks_per_trial):
    text = "method: grid\nparameters: {learning_rate: {values: [1e-4, 1e-3, 0.2, 3e-3, 1e-2, 3e-2]}}"
    words = [*ARGS, "--max_steps=24"]
    output = sweep(ranks, text, *words, flags=["--scheduler=halving", f"--ranks-per-trial={ranks_per_trial}"])
    best = trials(ranks)[2]
    assert len(trials(ranks)) == 6 and states(ranks).count("PRUNED") >= 3 and "Best: trial 2" in output
    assert "Trial 2 pauses" in output
    assert not list(ranks.folder.glob(f"{KEPT}/**/.paused-*"))
    command(ranks, ["run", *words, "--learning_rate=0.2", "--output_dir=alone"])
    assert result_in(ranks.folder / "alone")["loss"] == pytest.approx(best.value, abs=1e-6)


def test_the_scheduler_needs_the_metric_in_its_own_evaluations(ranks):
    output = sweep(ranks, RATES + "metric: {name: eval/los}", flags=["--scheduler=halving"], code=2)
    assert "Did you mean 'eval_loss'" in output and len(trials(ranks)) == 1


@pytest.mark.slow
def test_early_terminate_counts_loggings_of_the_metric(ranks):
    sweep(ranks, RATES + "early_terminate: {type: hyperband, min_iter: 2, eta: 2}", *ARGS, *EVALUATING)
    assert states(ranks) == "COMPLETE PRUNED PRUNED PRUNED"
    assert [trial.last_step for trial in trials(ranks)] == [8, 4, 4, 4]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("text", "words", "message", "ran"),
    [
        (
            RATES.replace("learning_rate", "learning_rat"),
            [],
            "called 'learning_rat'. Did you mean 'learning_rate'",
            0,
        ),
        (RATES + "  width: {values: [2, 2.5]}", [], "--width: invalid int value: '2.5'", 0),
        (RATES, ["--count", "2"], "no flag --count. The flags of hf-ddp go before", 0),
        (RATES, ["--widht=3"], "no flag --widht. Did you mean '--width'", 0),
        (
            RATES + "metric: {name: eval/los}",
            [],
            "never logged the metric 'eval/los'. Did you mean 'eval_loss'",
            1,
        ),
        (
            RATES + "metric: {name: eval/los}\nearly_terminate: {type: hyperband, min_iter: 1}",
            EVALUATING,
            "has evaluated without the metric 'eval/los'. Did you mean 'eval_loss'",
            1,
        ),
    ],
    ids=["flag", "value", "our flag", "fixed flag", "metric", "metric for pruning"],
)
def test_a_mistake_gets_one_early_error(ranks, text, words, message, ran):
    output = sweep(ranks, text, *ARGS, *words, code=2)
    assert message in output.splitlines()[-1] and "Traceback" not in output, output
    assert len(trials(ranks)) == ran if ran else not (ranks.folder / "out").exists()


@pytest.mark.slow
def test_a_study_with_other_choices_and_a_file_that_is_no_study_are_refused(ranks):
    sweep(ranks, RATES, flags=["--count=1", "--no-final-run"], count=1)
    assert "Pass --study-name" in sweep(ranks, RATES.replace("0.3", "0.4"), code=2)
    assert "is not an Optuna journal" in sweep(ranks, RATES, flags=["--storage=sweep.yaml"], code=2)
    assert "does not divide" in sweep(ranks, RATES, flags=["--ranks-per-trial=3"], code=2)
    assert states(ranks) == "COMPLETE"


def test_a_dry_run_shows_routes_and_commands_and_a_seed_repeats_them(ranks):
    text = "method: random\nparameters: {learning_rate: {min: 0.01, max: 0.2}}"
    output = sweep_script(ranks, TRAIN, text=text, flags=["--dry-run", "--seed=3"])
    assert "learning_rate  goes to a field" in output and not (ranks.folder / KEPT).exists()
    sweep_script(ranks, text=text, flags=["--seed=3", "--count=2"])
    assert all(f"--set learning_rate={trial.params['learning_rate']} train.py" in output for trial in trials(ranks))


@pytest.mark.slow
def test_an_earlier_studys_best_values_come_first(ranks):
    sweep_script(ranks, TRAIN)
    shutil.move(ranks.folder / KEPT, ranks.folder / "earlier")
    text = "method: random\nrun_cap: 1\nparameters: {learning_rate: {min: 0.0, max: 1}}"
    sweep_script(ranks, text=text, flags=["--start-from=earlier/study.log"])
    assert trials(ranks)[0].params == {"learning_rate": 0.3}


@pytest.mark.slow
def test_only_the_winner_keeps_checkpoints_and_a_disk_that_is_too_small_stops_the_sweep(ranks):
    words = [*ARGS, "--save_steps=4"]
    assert "will take about" in sweep(ranks, RATES, *words, flags=["--keep-checkpoints=best"], count=1)
    assert {path.parts[-4] for path in ranks.folder.glob(f"{KEPT}/run-*/files/out/checkpoint-*")} == {"run-0"}
    endless = "method: random\nrun_cap: 1e13\nparameters: {learning_rate: {min: 0.01, max: 0.2}}"
    assert "--keep-checkpoints best" in sweep(ranks, endless, *words, flags=["--storage=b"], count=1, code=2)
    assert len(trials(ranks, "b")) == 1


def test_a_terminal_gets_one_live_table_and_none_of_the_trials_output(ranks):
    def body(rank):
        import os

        os.isatty = lambda descriptor: True
        return agent(["sweep", "sweep.yaml", *ARGS, "--logging_steps=1"])

    (ranks.folder / "sweep.yaml").write_text(grid({"learning_rate": [0.1, 0.2], "note": ["[red]a"]}))
    assert ranks.agreed(body, 1, env={"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "120"}) == 0
    assert "time left" in ranks.output and "1 of 8" in ranks.output and "grad_norm" not in ranks.output
    assert "grad_norm" in log_of(ranks, 1)


@pytest.mark.slow
def test_the_summarization_example_has_a_sweep(ranks):
    model = save_tiny(toys.translator(), ranks.folder / "tiny")
    words = [f"--model_name_or_path={model}", "--max_target_length=4", "--max_train_samples=8", "--max_eval_samples=2"]
    command(
        ranks, ["sweep", "--count=2", EXAMPLE, *words, "--num_train_epochs=1", "--report_to=none", "--output_dir=out"]
    )
    first = trials(ranks)[0]
    assert len(trials(ranks)) == 2 and "FAIL" not in states(ranks)
    assert first.value == json.loads((folder(ranks, 0) / "files/out/eval_results.json").read_text())["eval_rougeL"]
