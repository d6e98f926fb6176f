"""A study is not continued on other data, another model or other arguments, and is not refused for anything else."""

import random
from types import SimpleNamespace

import optuna
import pytest
import torch
import transformers

import toys
from hf_ddp_ext import optimize
from hf_ddp_ext.errors import StudyRefused
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study import digests
from hf_ddp_ext.search.study.records import StudyRecord
from hf_ddp_ext.trials.checks import fingerprint, row_hashes
from toys import Regressor, points, rate_space, searcher, sentences

STORED = {"storage": "study.log", "load_if_exists": True, "n_trials": 1}


def corrected(rows, index=7):
    return [row | {"labels": 1 - row["labels"]} if place == index else row for place, row in enumerate(rows)]


class Augmented(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] | {"x": self.rows[index]["x"] + torch.randn(3) / 100}


def are_alike(one, other, pad_token=None):
    args = SimpleNamespace(remove_unused_columns=False)
    trainer = SimpleNamespace(args=args, model=None, processing_class=SimpleNamespace(pad_token_id=pad_token))
    return not digests.differ(fingerprint.of_data(trainer, one), fingerprint.of_data(trainer, other))


def renamed(rows):
    return [{f"my {name}": value for name, value in row.items()} for row in rows]


def test_rows_are_compared_by_content():
    rows = points(50)
    assert are_alike(rows, points(50)[::-1])
    assert are_alike(Augmented(rows), Augmented(rows))
    assert are_alike(rows, [row | {"note": "new"} for row in rows])
    assert are_alike(rows, renamed(rows))
    assert not are_alike(rows, corrected(rows))
    assert not are_alike(rows, renamed(corrected(rows)))
    assert not are_alike(rows, rows[:-1])
    assert not are_alike(Augmented(rows), Augmented(corrected(rows)))
    assert not are_alike(rows, [*rows[:-1], rows[-1] | {"x": rows[0]["x"]}])


def test_rows_that_are_shuffled_and_then_padded_in_batches_are_the_same():
    def prepared(seed):
        rows = random.Random(seed).sample(sentences(40, 0, "target"), 40)
        for start in range(0, 40, 3):
            for name in ("input_ids", "labels"):
                width = max(len(row[name]) for row in rows[start : start + 3])
                for row in rows[start : start + 3]:
                    row[name] = row[name] + [1] * (width - len(row[name]))
        return rows

    assert are_alike(prepared(0), prepared(1), pad_token=1)
    assert not are_alike(prepared(0), sentences(40, 1, "target"), pad_token=1)


def test_of_large_data_the_labels_are_compared_and_no_sample(monkeypatch):
    table = pytest.importorskip("datasets").Dataset.from_list
    monkeypatch.setattr(row_hashes, "_ARROW_BYTES", 10_000)
    rows = sentences(500)
    assert are_alike(table(rows), table(rows[::-1]))
    assert not are_alike(table(rows), table(corrected(rows)))


def test_an_arrow_table_is_compared_by_content(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [row | {"text": f"row {number}"} for number, row in enumerate(sentences(3000))]
    table = datasets.Dataset.from_list(rows)
    table.save_to_disk(tmp_path / "copy")
    assert are_alike(table, datasets.load_from_disk(tmp_path / "copy"))
    assert are_alike(table, table.shuffle())
    assert are_alike(table, rows)
    assert not are_alike(table, corrected(rows))
    assert are_alike(table.select(range(0, 3000, 2)), datasets.Dataset.from_list(rows[::2]))
    for changed in (
        corrected(rows, 2001),
        [*rows[1:], rows[0] | {"text": "x"}],
        [*rows[1:], rows[0] | {"input_ids": [3, 2]}],
    ):
        assert not are_alike(table, datasets.Dataset.from_list(changed))


def test_hyperparameter_search_refuses_changed_inputs_before_any_trial(ranks):
    def search(allow_changes=False, **changes):
        trainer = searcher(**changes)
        trainer.hyperparameter_search(rate_space, allow_changes=allow_changes, **STORED)
        return trainer

    def body(rank):
        for changes, expected in (
            ({"train": corrected(points(40))}, "the training data"),
            ({"evaluation": corrected(points(9, 500))}, "the validation data"),
            ({"model_init": lambda: Regressor(7)}, "the model"),
            ({"weight_decay": 0.1}, r"weight_decay \(from 0 to 0.1\)"),
        ):
            with pytest.raises(ValueError, match=f"change to {expected}, .*allow_changes=True"):
                search(**changes)
        trainer = search()
        trainer.train()
        trainer.hyperparameter_search(rate_space, **STORED)
        search(allow_changes=True, train=points(32))
        with pytest.raises(ValueError, match="the training data"):
            search()
        return toys.states(search(train=points(32)))

    ranks.run(lambda rank: search() and None, 1)
    assert ranks.agreed(body) == ["COMPLETE"] * 5


def test_data_that_the_search_itself_gave_the_trainer_is_no_change(ranks):
    def body(rank):
        def space(trial):
            trainer.train_dataset = points(trial.suggest_int("rows", 16, 32))
            return {}

        trainer = searcher()
        for _ in range(2):
            trainer.hyperparameter_search(space, **STORED)
        return toys.states(trainer)

    assert ranks.agreed(body, 1) == ["COMPLETE"] * 2


def test_pretrained_weights_count_but_not_their_place_or_a_new_head(ranks):
    def body(rank):
        def search(folder):
            def objective(trial):
                torch.seed()
                model = transformers.BertForSequenceClassification.from_pretrained(folder)
                settings = {"train": sentences(16), "evaluation": sentences(4)} | rate_space(trial)
                return toys.trainer(model, max_steps=1, **settings).train().training_loss

            return optimize(objective, **STORED)

        for folder in ("first", "copy"):
            toys.classifier().bert.save_pretrained(folder)
        transformers.BertModel(toys.classifier().config).save_pretrained("other")
        search("first")
        search("copy")
        with pytest.raises(ValueError, match="change to the model"):
            search("other")
        return [trial.state.name for trial in search("first").trials]

    assert ranks.agreed(body, 1) == ["COMPLETE", "COMPLETE", "FAIL", "COMPLETE"]


def test_only_arguments_that_no_trial_sets_must_stay(ranks):
    def space(trial):
        return {"learning_rate": trial.suggest_float("rate", 0.01, 0.1)}

    def search(**changes):
        searcher(**changes).hyperparameter_search(space, **STORED)

    def with_another_batch(rank):
        with pytest.raises(ValueError, match=r"global batch \(from 8 to 2\)"):
            search(per_device_train_batch_size=2)

    ranks.run(lambda rank: search())
    ranks.run(lambda rank: search(learning_rate=0.5, per_device_train_batch_size=8), 1)
    assert "another number of ranks" not in ranks.output
    ranks.run(with_another_batch, 1)
    ranks.run(lambda rank: search(per_device_train_batch_size=8))
    assert "another number of ranks" in ranks.output


@pytest.mark.parametrize("options", [{}, {"ranks_per_trial": 1}])
def test_optimize_is_refused_only_if_the_same_values_build_something_else(ranks, options):
    def body(rank):
        def search(name, train, trials=2, **settings):
            def objective(trial):
                model = Regressor(trial.suggest_int("width", 2 + trial.number, 2 + trial.number))
                trainer = toys.trainer(model, train=train(trial), max_steps=1, **rate_space(trial) | settings)
                return trainer.train().training_loss

            study = optimize(objective, study_name=name, **STORED | options | {"n_trials": trials})
            return {trial.state.name for trial in study.trials}

        def cut(trial):
            """The first job's trials cut nothing."""
            most = 99 - trial.number if trial.number < 2 else 8 + trial.number
            return points(16)[: trial.suggest_int("most", most, most)]

        for _ in range(2):
            assert search("cut", cut) == {"COMPLETE"}
            assert search("unseeded", lambda trial: random.sample(points(99), 16)) == {"COMPLETE"}
        with pytest.raises(ValueError, match=r"change to weight_decay \(from 0 to 0.1\), so"):
            search("cut", cut, 1, weight_decay=0.1)
        with pytest.raises(ValueError, match="change to the training data, so"):
            search("cut", lambda trial: corrected(cut(trial)), 1)

    ranks.run(body)


def test_changed_data_is_proved_by_an_objective_that_stops_its_study(ranks):
    def search(rows):
        def objective(trial):
            trial.study.stop()
            return toys.trainer(train=rows, max_steps=1, **rate_space(trial)).train().training_loss

        optimize(objective, **STORED)

    def body(rank):
        search(points(8))
        with pytest.raises(ValueError, match="change to the training data, so"):
            search(corrected(points(8)))

    ranks.run(body, 1)


def test_a_trial_trains_the_same_after_the_objective_was_replayed(ranks):
    def body(rank):
        def objective(trial):
            calls.append(trial.number)
            model = Regressor(seed=None)
            rows = points(trial.suggest_int("rows", 8 + trial.number, 8 + trial.number))
            return toys.trainer(model, train=rows, max_steps=2).train().training_loss

        calls = []
        scores = []
        unstored = optuna.create_study()
        for options in (STORED, {"study": unstored, "n_trials": 1, "allow_changes": True}) * 2:
            transformers.set_seed(5)
            study = optimize(objective, **options)
            scores.append(study.trials[-1].value)
        return calls, scores

    calls, scores = ranks.agreed(body)
    assert calls == [0, 0, 1, 0, 1, 1]
    assert scores[2] == scores[3]


def test_other_validation_data_that_is_given_after_the_training_is_refused(ranks):
    def search(rows):
        def objective(trial):
            trainer = toys.trainer(options={"eval_dataset": None}, max_steps=1)
            trainer.train()
            return trainer.evaluate(rows)["eval_loss"]

        optimize(objective, **STORED)

    ranks.run(lambda rank: [search(points(8)) for _ in range(2)], 1)

    def with_other_rows(rank):
        with pytest.raises(StudyRefused, match="a change to the validation data"):
            search(points(8, 50))

    ranks.run(with_other_rows, 1)
    ranks.run(lambda rank: search(points(8)), 1)


def test_validation_data_that_is_given_after_the_training_may_be_cut_differently(ranks):
    def search(length):
        def objective(trial):
            trainer = toys.trainer(toys.classifier(), train=rows, options={"eval_dataset": None}, max_steps=1)
            trainer.train()
            return trainer.evaluate([row | {"input_ids": row["input_ids"][:length]} for row in rows])["eval_loss"]

        rows = [{"input_ids": [5 + n, 6, 7, 8], "labels": n % 2} for n in range(8)]
        return len(optimize(objective, **STORED).get_trials(states=[optuna.trial.TrialState.COMPLETE]))

    assert ranks.agreed(lambda rank: [search(4), search(2)], 1) == [1, 2]
    assert "Trial 1 differs from trial 0 in the validation data" in ranks.output


def test_trials_side_by_side_must_hold_the_same_presharded_data(ranks):
    def body(rank):
        def search(rows):
            def objective(trial):
                trainer = toys.trainer(train=rows(trial), ddp_presharded_data=True, max_steps=1)
                return trainer.train().training_loss

            optimize(objective, n_trials=2, ranks_per_trial=1)

        search(lambda trial: points(trial.suggest_int("rows", 8 + trial.number, 8 + trial.number)))
        with pytest.raises(ValueError, match="different presharded data"):
            search(lambda trial: points(16)[rank::2])

    ranks.run(body)


def test_a_record_of_format_1_still_counts():
    study = optuna.create_study()
    study.add_trial(optuna.trial.create_trial(value=1.0))
    StudyRecord.update(study, setup={"weight_decay": "0"})
    rest = {"arguments": {}, "shard_of": None, "job": "0123456789ab"}
    seen = [
        {"parts": {"the training data": {"rows": "40", "all rows of ['x']": "00ff"}}, "number": None} | rest,
        {"parts": {"the model": {"layers": "ab"}}, "number": 0} | rest,
    ]
    compat.set_study_attr(study, "hf_ddp_ext:inputs", {"version": 1, "seen": seen})
    same = {"weight_decay": {"value": "0"}, "the training data": {"rows": "40", "column x": "1234"}}
    other = {"weight_decay": {"value": "0.1"}, "the training data": {"rows": "41"}}
    assert digests.compare(study, same) == []
    assert digests.compare(study, other) == list(other)
    digests.store(study, {"train.py": {"content": "cd"}})
    assert digests.compare(study, other) == list(other)
    assert digests.DigestRecord.of(study).of_trial == {"the model": {"layers": "ab"}}
    compat.set_study_attr(study, "hf_ddp_ext:inputs", {"version": 3})
    with pytest.raises(ValueError, match="newer hf_ddp_ext"):
        digests.compare(study, same)
