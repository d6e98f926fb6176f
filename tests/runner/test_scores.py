"""A trial's score is the one that the script means."""

import pytest

import sweeps
from sweeps import BUILD, KEPT, RATES, TRAIN, grid, log_of, states, study, sweep_script, trials
from toys import close_to

OPPOSITE = "opposite = [row | {'labels': -row['labels']} for row in toys.points(9, 900)]\n"
WITHOUT_DATA = TRAIN.replace(", eval_dataset=toys.points(9, 500)", "")
TWO = grid({"learning_rate": [0.01, 0.3]})
NO_FINAL = ["--no-final-run"]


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
    assert f"KEPT {first.value}" in log_of(ranks, 0)
    assert first.value < first.intermediate_values[6]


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


def printed(ranks, number=0):
    return [float(part.split()[0]) for part in log_of(ranks, number).split("LOSS")[1:]]


TRAININGS = """
model = toys.Regressor()
for data, validation, is_new in %s:
    model = toys.Regressor() if is_new else model
    trainer = Trainer(model, TrainingArguments(**SETTINGS), train_dataset=data, eval_dataset=validation)
    trainer.train()
    print("LOSS", trainer.evaluate(validation or B)["eval_loss"])
"""
PARTS = "A, B, C = toys.points(24), toys.points(24, 24), toys.points(8, 100)"


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("trainings", "shares"),
    [
        ("[(A, B, True), (B, A, True)]", [0.5, 0.5]),
        ("[(A, B, True), (A + B, B, True)]", [1, 0]),
        ("[(A, B, True), (B, A, True), (A + B, None, True)]", [0.5, 0.5, 0]),
        ("[(A, B, True), (C, B, False)]", [0, 1]),
        ("[(A, B, True), (C, None, False)]", [0, 1]),
        ("[(A, C, True), (A, B, False)]", [0, 1]),
        ("[(A, None, True), (C, B, False)]", [0, 1]),
    ],
    ids=["folds", "refit", "folds and refit", "stages", "a stage without data", "two sets", "data only later"],
)
def test_several_trainings(ranks, trainings, shares):
    sweep_script(ranks, PARTS, TRAININGS % trainings, text=TWO, flags=NO_FINAL)
    for trial in trials(ranks):
        losses = printed(ranks, trial.number)[-len(shares) :]
        assert trial.value == close_to(sum(share * loss for share, loss in zip(shares, losses, strict=True)))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "other",
    [
        "Trainer(toys.Regressor(), args, eval_dataset=trainer.eval_dataset).evaluate()",
        "trainer.model.load_state_dict(toys.Regressor().state_dict())\ntrainer.evaluate()",
        "trainer.evaluate(trainer.train_dataset)",
    ],
    ids=["another trainer", "the untrained weights", "the training rows"],
)
def test_another_models_or_other_rows_evaluation_does_not_count(ranks, other):
    sweep_script(ranks, TRAIN, "print('LOSS', trainer.evaluate()['eval_loss'])\n", other, text=TWO, flags=NO_FINAL)
    assert trials(ranks)[0].value == close_to(printed(ranks)[0])
    assert study(ranks).best_trial.number == 1


def test_weights_that_the_script_changes_before_its_evaluation_count_in_every_trial(ranks):
    script = "trainer.model.last.weight.data *= 0.5\ntrainer.evaluate()\nprint('EXPORT')"
    sweep_script(ranks, TRAIN, script, text=TWO)
    assert "EXPORT" in log_of(ranks, 0)
    assert "EXPORT" not in log_of(ranks, 1)
    assert sweeps.result_of(ranks)["final_score"] == close_to(trials(ranks)[1].value)


def test_a_switch_that_opens_a_second_training_is_not_cut_off(ranks):
    script = "AGAIN = False" + TRAIN + "if AGAIN:\n    trainer.train()\n"
    sweep_script(ranks, script, text=grid({"AGAIN": [False, True]}), flags=NO_FINAL)
    assert study(ranks).best_params == {"AGAIN": True}


HOLDING_OUT = """
data = toys.points(%d)
seen = set()
model = toys.Regressor(spy=lambda hidden, row: hidden.requires_grad and seen.update(row.tolist()))
trainer = Trainer(model, TrainingArguments(**SETTINGS | {"max_steps": 10}), train_dataset=data%s)
trainer.add_callback(toys.On(train_end=lambda *_: print("UNSEEN", sorted(set(range(len(data))) - seen), "END")))
trainer.train()
"""


def unseen(ranks):
    logs = sorted(ranks.folder.glob(f"{KEPT}/*/output.log"))
    return [log.read_text().rpartition("UNSEEN")[2].partition("END")[0].strip() for log in logs]


@pytest.mark.sampled
@pytest.mark.parametrize("validation", ["", ", eval_dataset=data"], ids=["none", "its training rows"])
def test_rows_are_held_out_alike_in_all_trials_but_not_in_the_final_run(ranks, validation):
    assert "too few to hold some out" in sweep_script(ranks, HOLDING_OUT % (8, validation), code=2)
    assert "held out" in sweep_script(ranks, HOLDING_OUT % (40, validation), text=TWO, flags=["--study-name=b"])
    final, *in_trials = unseen(ranks)
    assert final == "[]"
    assert len({each for each in in_trials if each.count(",") == 3}) == 1


def test_a_first_trial_that_evaluates_data_of_its_own_runs_again_with_all_rows(ranks):
    evaluation = "print('LOSS', trainer.evaluate(toys.points(9, 500))['eval_loss'])"
    sweep_script(ranks, HOLDING_OUT % (40, ""), evaluation, text=TWO, flags=NO_FINAL)
    assert unseen(ranks) == ["[]", "[]"]
    assert trials(ranks)[0].value == close_to(printed(ranks)[0])


def test_an_unseeded_split_is_the_same_in_all_trials_and_the_final_run_says_that_its_own_differs(ranks):
    script = """
import datasets
rows = [row | {"x": row["x"].tolist(), "labels": float(row["labels"])} for row in toys.points(60)]
parts = datasets.Dataset.from_list(rows).train_test_split(0.3)
Trainer(toys.Regressor(), TrainingArguments(**SETTINGS), None, parts["train"], parts["test"]).train()
"""
    assert "on other validation rows" in sweep_script(ranks, script)
    assert states(ranks) == "COMPLETE COMPLETE COMPLETE"


def test_a_value_that_chooses_the_validation_rows_is_named_before_it_trains(ranks):
    script = "FIRST = 500" + TRAIN.replace("9, 500", "9, FIRST")
    assert "FIRST=600 has other validation rows" in sweep_script(
        ranks, script, text=grid({"FIRST": [500, 600]}), code=2
    )
    assert "train_loss" not in log_of(ranks, 1)


def test_rows_that_are_only_cut_differently_are_the_same_rows(ranks):
    script = """
LENGTH = 8
data = [row | {"input_ids": row["input_ids"][:LENGTH]} for row in toys.sentences(24)]
Trainer(toys.classifier(), TrainingArguments(**SETTINGS), toys.collate, data[:16], data[16:]).train()
"""
    sweep_script(ranks, script, text=grid({"LENGTH": [5, 8]}), flags=NO_FINAL)
    assert states(ranks) == "COMPLETE COMPLETE"


GAIN = """
SETTINGS |= {"metric_for_best_model": %r, "greater_is_better": %r}
%s
trainer.compute_metrics = lambda outputs: {%r: -float(((outputs.predictions - outputs.label_ids) ** 2).mean())}
trainer.train()
"""


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "is_greater"), [("neg_loss", True), ("quality", None)])
def test_a_sweep_takes_the_scripts_own_metric_and_direction(ranks, name, is_greater):
    assert f"maximizes eval_{name}" in sweep_script(
        ranks, GAIN % (name, is_greater, BUILD, name), text=TWO, flags=NO_FINAL
    )
    assert study(ranks).best_trial.number == 1


SPAWNING = "import subprocess\nsubprocess.run([sys.executable, '-m', 'torch.distributed.run', 'cache/other.py'])"
SEARCHING = "import optuna\nstudy = optuna.create_study()\ntry:\n    study.ask()\nexcept BaseException:\n    pass"
NO_LABELS = """
class Plain(toys.Regressor):
    def forward(self, x, y):
        return super().forward(x, y)
data = [{"x": row["x"], "y": row["labels"]} for row in toys.points(40)]
Trainer(Plain(), TrainingArguments(**SETTINGS), train_dataset=data[8:], eval_dataset=data[:8]).train()
"""


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (SEARCHING + TRAIN, "a search of its own"),
        (BUILD + "trainer.hyperparameter_search()", "a search of its own"),
        (SPAWNING, "starts a launcher (torch.distributed.run)"),
        ("os.execvp('accelerate', ['accelerate', 'launch', 'other.py'])", "starts a launcher"),
        (
            "os.makedirs('cache/checkpoint-3', exist_ok=True)" + BUILD + "trainer.train('cache/checkpoint-3')",
            "checkpoint-3",
        ),
        (NO_LABELS, "gives no loss"),
        (TRAIN.replace("toys.points(9, 500)", "{'a': toys.points(4, 50), 'b': toys.points(4, 60)}"), "eval_b_loss"),
        (GAIN % ("wer", None, BUILD, "wer"), "--goal"),
    ],
    ids=["optuna", "trainer's search", "torchrun", "exec", "resuming", "no loss", "several sets", "direction"],
)
def test_what_can_be_known_is_refused_before_any_trial(ranks, script, cause):
    assert cause in sweep_script(ranks, script, code=2)
    assert not list(ranks.folder.glob(f"{KEPT}/run-*"))


@pytest.mark.sampled
@pytest.mark.parametrize("flags", [[], ["--parallel=2"]])
def test_a_score_in_a_file_is_each_trials_own(ranks, flags):
    (ranks.folder / "scores.json").write_text('{"dev": [{"quality": 100}]}')
    script = "json.dump({'dev': [{'quality': -trainer.evaluate()['eval_loss']}]}, open('scores.json', 'w'))"
    text = grid(RATES, metric={"name": "scores.json:dev.0.quality", "goal": "maximize"})
    sweep_script(ranks, TRAIN, script, text=text, flags=flags, count=1 + len(flags))
    assert len({trial.value for trial in trials(ranks)}) == 3
    assert sweeps.result_of(ranks)["final_score"] == study(ranks).best_value
    assert "has not written scores.json" in sweep_script(ranks, TRAIN, text=text, flags=["--study-name=b"], code=2)
