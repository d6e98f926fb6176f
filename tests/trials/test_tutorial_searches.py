"""A search as tutorials write it: the best values take effect, and what stock completes is not refused."""

import itertools

import optuna
import pytest
import torch
import transformers

import repeats
import toys
from toys import Regressor, Stream, close_to, points, rate_space, searcher, sentences, states


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "count"), [(range(6), 1), (range(6, 10), 2)])
def test_four_ways_to_the_best_model_agree(tmp_path, seeds, count):
    assert repeats.differences(seeds, count, tmp_path) == {}


def test_values_that_are_assigned_after_a_search_count_in_each_later_call(ranks):
    data = {"train": sentences(16), "evaluation": sentences(8, 90)}
    chosen = {"per_device_train_batch_size": 2, "label_smoothing_factor": 0.3, "neftune_noise_alpha": 5.0}

    def trained(trainer):
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    def body(rank):
        trainer = searcher(lambda: toys.classifier(), **data)
        best = trainer.hyperparameter_search(lambda trial: chosen, n_trials=1)
        vars(trainer.args).update(chosen)
        assert trainer.evaluate()["eval_loss"] == close_to(best.objective)
        assert trained(trainer) == close_to(best.objective)
        trainer.args.per_device_train_batch_size = 3
        other = searcher(lambda: toys.classifier(), **data | chosen | {"per_device_train_batch_size": 3})
        assert trained(trainer) == close_to(trained(other))

    ranks.run(body)


def test_the_replayed_trial_looks_as_the_real_one_did(ranks):
    def body(rank):
        seen = []

        def model_init(trial):
            if not isinstance(trial, optuna.Trial):
                return Regressor(2)
            seen.append((trial.number, list(trial.params), trial.distributions))
            return Regressor(trial.suggest_int("width", 5, 9))

        trainer = searcher(model_init)
        best = trainer.hyperparameter_search(rate_space, n_trials=1)
        assert trainer.model.first.out_features == best.hyperparameters["width"]
        trainer.train(trial=best)
        assert seen == [seen[0]] * 3

    ranks.run(body, 1)  # of two ranks, the slower one may see a value that the other has already drawn


@pytest.mark.parametrize("kind", ["slope", "lora_alpha", "frozen base"])
def test_a_winner_that_is_rebuilt_as_another_model_is_an_error_to_use(ranks, kind):
    peft = pytest.importorskip("peft")

    def body(rank):
        def model_init():
            is_other = bool(trainer and toys.study_of(trainer))
            model = toys.classifier()
            model.dropout = torch.nn.LeakyReLU(0.5 if is_other and kind == "slope" else 0.1)
            if is_other and kind == "frozen base":
                model.bert.pooler.dense.weight.data.neg_()
            alpha = 8 if is_other and kind == "lora_alpha" else 63
            return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=alpha, task_type="SEQ_CLS"))

        trainer = None
        trainer = searcher(model_init, train=sentences(16), evaluation=sentences(4), label_names=["labels"])
        trainer.hyperparameter_search(rate_space, n_trials=1)
        with pytest.raises(RuntimeError, match="other layers or settings"):
            trainer.evaluate()

    ranks.run(body)


def test_a_config_that_the_trials_share_is_no_other_model(ranks):
    def body(rank):
        config = toys.classifier().config
        data = {"train": sentences(16), "evaluation": sentences(4)}
        trainer = searcher(lambda: transformers.BertForSequenceClassification(config), **data | toys.KEEPING_BEST)
        best = trainer.hyperparameter_search(rate_space, n_trials=1)
        assert trainer.evaluate()["eval_loss"] == close_to(best.objective)

    ranks.run(body, 1)


def test_generation_settings_outlast_a_training_after_the_search(ranks):
    def body(rank):
        rows = sentences(8, 0, "target")
        config = transformers.GenerationConfig(min_length=30, decoder_start_token_id=0, pad_token_id=0)
        settings = {"predict_with_generate": True, "generation_max_length": 25, "generation_config": config}
        settings |= {"cls": transformers.Seq2SeqTrainer, "train": rows, "evaluation": rows, "max_steps": 2}
        trainer = searcher(lambda: toys.translator(), **settings)
        best = trainer.hyperparameter_search(lambda trial: {"generation_max_length": 29}, n_trials=1)
        trainer.train(trial=best)
        assert trainer.predict(rows).predictions.shape[1] == 29
        trainer.train()
        assert trainer.model.generation_config.min_length == 30
        assert trainer.predict(rows).predictions.shape[1] == 25

    ranks.run(body, 1)


def test_the_default_objective_leaves_out_a_count_of_tokens_such_as_trls(ranks):
    def body(rank):
        tokens = itertools.count(100.0, 100.0)
        options = {"compute_metrics": lambda outputs: {"accuracy": 0.5, "num_tokens": next(tokens)}}
        return searcher(options=options).hyperparameter_search(rate_space, n_trials=2, direction="maximize").objective

    assert ranks.agreed(body, 1) == 0.5


@pytest.mark.parametrize("count", [1, 2])
def test_an_empty_stream_is_an_error(ranks, count):
    def body(rank):
        with pytest.raises(ValueError, match="stream that has no batch"):
            toys.trainer(train=Stream([])).train()
        with pytest.raises(ValueError, match="stream that has no batch"):
            searcher(train=Stream([])).hyperparameter_search(rate_space, n_trials=2)

    ranks.run(body, count)


def test_the_default_space_leaves_out_what_has_no_effect(ranks):
    def body(rank):
        def searched(**settings):
            return set(searcher(**settings).hyperparameter_search(n_trials=1).hyperparameters)

        stock = {"learning_rate", "num_train_epochs", "seed", "per_device_train_batch_size"}
        own_optimizer = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.01})}
        assert searched(max_steps=-1) == stock
        assert searched(train=Stream(points(40))) == stock - {"num_train_epochs"}
        assert searched(max_steps=-1, options=own_optimizer) == stock - {"learning_rate"}

    ranks.run(body)


def test_a_constant_in_the_space_is_no_searched_value(ranks):
    def body(rank):
        def model_init(trial):
            return Regressor(trial.params.get("width", 2) if trial else 2)

        def with_width(trial):
            trial.suggest_int("width", 3, 5)
            return {"num_train_epochs": 3}

        for space in (
            lambda trial: rate_space(trial) | {"num_train_epochs": 3},
            lambda trial: {"learning_rate": 10 ** trial.suggest_float("exponent", -3, -1), "num_train_epochs": 3},
            with_width,
        ):
            trainer = searcher(model_init)
            trainer.hyperparameter_search(space, n_trials=1)
            assert states(trainer) == ["COMPLETE"]
        searcher().hyperparameter_search(lambda trial: {"comment": "first try"}, n_trials=1)
        for space in (
            lambda trial: {"num_train_epochs": trial.suggest_float("epochs", 1, 3)},
            lambda trial: {"num_train_epochs": 2 ** trial.suggest_float("exponent", 1, 3)},
        ):
            with pytest.raises(ValueError, match="changes nothing with max_steps"):
                searcher().hyperparameter_search(space, n_trials=1)

    ranks.run(body)
    assert "'comment', which is not a training argument" in ranks.output
