"""A study is not continued on other data or another model, and is not refused for anything else."""

import pytest
import torch
import transformers

import toys
from hf_ddp_ext import optimize
from hf_ddp_ext.search.coordinator.changes import differ
from hf_ddp_ext.trials.checks.data_digest import of_data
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


def are_alike(one, other, columns=None):
    return not differ(of_data(one, columns), of_data(other, columns))


def test_rows_are_compared_by_content():
    rows = points(50)
    assert are_alike(rows, points(50)[::-1]) and are_alike(Augmented(rows), Augmented(rows))
    assert are_alike(rows, [row | {"row": 0} for row in rows], columns=["x", "labels"])
    assert not are_alike(rows, corrected(rows)) and not are_alike(rows, rows[:-1])
    assert not are_alike(Augmented(rows), Augmented(corrected(rows)))
    assert not are_alike(rows, [*rows[:-1], rows[-1] | {"x": rows[0]["x"]}])


def test_reading_the_rows_leaves_the_random_state_and_never_touches_a_stream():
    class Once(torch.utils.data.IterableDataset):
        def __iter__(self):
            raise AssertionError("the stream was read")

    data, before = Augmented(points(9)), torch.get_rng_state()
    assert of_data(data, None) and torch.equal(before, torch.get_rng_state())
    assert of_data(Once(), None) == {}


def test_an_arrow_table_is_compared_by_content(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [row | {"text": f"row {number}"} for number, row in enumerate(sentences(3000))]
    table = datasets.Dataset.from_list(rows)
    table.save_to_disk(tmp_path / "copy")
    assert are_alike(table, datasets.load_from_disk(tmp_path / "copy")) and are_alike(table, table.shuffle())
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


def test_optimize_compares_only_what_the_searched_values_do_not_choose(ranks):
    def body(rank):
        def search(name, train, trials):
            def objective(trial):
                model = Regressor(trial.suggest_int("width", 2 + trial.number, 2 + trial.number))
                return toys.trainer(model, train=train(trial), max_steps=1, **rate_space(trial)).train().training_loss

            return optimize(objective, study_name=name, **STORED | {"n_trials": trials})

        for _ in range(2):
            search("chosen", lambda trial: points(trial.suggest_int("rows", 8 + trial.number, 8 + trial.number)), 2)
            search("fixed", lambda trial: points(16), 2)
        with pytest.raises(ValueError, match="change to the training data, so"):
            search("fixed", lambda trial: corrected(points(16)), 1)

    ranks.run(body)
