"""A searched value that has no effect stops the search, and one that is read out of our sight does not."""

import dataclasses

import pytest
import torch

import toys
from hf_ddp_ext import DDPCallback, DDPTrainingArguments, optimize
from hf_ddp_ext.trials.checks import side_effects
from toys import Regressor, points, rate_space, searcher, states

SETTINGS = {}
BOUNDS = [1, 2]


def drawing(*names):
    return lambda trial: {name: trial.suggest_float(name, 1, 2) for name in names}


class OwnOptimizer(toys.Trainer):
    rate = staticmethod(lambda trainer: 0.01)

    def create_optimizer(self, *unused):
        self.optimizer = torch.optim.SGD(self.model.parameters(), self.rate(self))
        return self.optimizer


def test_only_a_function_that_changes_nothing_outside_is_known_to_keep_its_values():
    assert not side_effects.may_pass_on(rate_space)
    assert not side_effects.may_pass_on(lambda trial: {"x": trial.suggest_float("x", *BOUNDS)})
    assert side_effects.may_pass_on(lambda trial: SETTINGS.update(rate_space(trial)) or SETTINGS)
    assert side_effects.may_pass_on(lambda trial: setattr(toys, "x", rate_space(trial)))


def test_values_without_effect_are_refused_in_the_first_trial(ranks):
    def body(rank):
        by_options = {"options": {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.01})}}
        for space, settings, options, expected in (
            (drawing("lerning_rate"), {}, {}, "Did you mean 'learning_rate'"),
            (drawing("dropout"), {"save_strategy": "steps", "save_steps": 2}, {}, "'dropout'.*changes nothing"),
            (drawing("dropout"), {}, {"hp_name": lambda trial: str(trial.params["dropout"])}, "'dropout'"),
            (drawing("dropout"), {"max_steps": 16}, {"scheduler": "halving"}, "'dropout'"),
            (drawing("num_train_epochs"), {}, {}, "changes nothing with max_steps=6"),
            (rate_space, by_options, {}, "'learning_rate'.*without reading"),
            (rate_space, {"cls": OwnOptimizer}, {}, "'learning_rate'.*without reading"),
        ):
            trainer = searcher(**settings)
            with pytest.raises(ValueError, match=expected):
                trainer.hyperparameter_search(space, n_trials=3, catch=ValueError, **options)
            assert states(trainer) == ["FAIL"]

    ranks.run(body)


def test_values_that_are_read_in_other_ways_are_let_through(ranks):
    def body(rank):
        shared = {}

        def passing_on(trial):
            shared.update(rate_space(trial) | drawing("learning_rate2")(trial))
            return shared

        def own(rate):
            return {"cls": type("Own", (OwnOptimizer,), {"rate": staticmethod(rate)})}

        reading = toys.On(step_end=lambda state, control: rank == 1 and state.trial_params["decay"])
        for space, settings in (
            (drawing("width"), {"model_init": lambda trial: Regressor(int(trial.params["width"]) if trial else 2)}),
            (drawing("decay"), {"callbacks": [reading]}),
            (passing_on, own(lambda trainer: shared["learning_rate"] / shared["learning_rate2"])),
            (rate_space, own(lambda trainer: trainer.args.learning_rate / 2)),
            (rate_space, own(lambda trainer: vars(trainer.args)["learning_rate"])),
        ):
            trainer = searcher(**settings)
            trainer.hyperparameter_search(space, n_trials=2)
            assert states(trainer) == ["COMPLETE"] * 2

    ranks.run(body)


def test_a_rate_that_an_objectives_optimizer_ignores_is_refused_before_a_second_training(ranks):
    def body(rank):
        steps = []

        def objective(trial, scale):
            rate = rate_space(trial)["learning_rate"]
            model = Regressor()
            options = {"optimizers": (torch.optim.SGD(model.parameters(), rate * scale or 0.01), None)}
            counting = toys.at_step(1, lambda: steps.append(trial.number))
            return toys.trainer(model, options=options, callbacks=[counting], learning_rate=rate).train().training_loss

        with pytest.raises(ValueError, match=r"'learning_rate'.*whatever is drawn"):
            optimize(lambda trial: objective(trial, 0), 3)
        optimize(lambda trial: objective(trial, 0.5), 3)
        return steps

    assert ranks.agreed(body) == [0, 0, 1, 2]


def test_a_subclass_of_the_arguments_derives_its_fields_once(ranks):
    def body(rank):
        runs, seen = [], []

        @dataclasses.dataclass
        class Config(DDPTrainingArguments):
            r: float = 1.0

            def __post_init__(self):
                super().__post_init__()
                runs.append(1)
                self.learning_rate *= 8
                self.alpha = 2 * self.r

        args = toys.arguments(Config, learning_rate=0.01)
        look = toys.On(train_begin=lambda *_: seen.append((args.learning_rate, args.alpha)))
        data = {"train_dataset": points(16), "eval_dataset": points(4), "callbacks": [DDPCallback(), look]}
        trainer = toys.Trainer(model_init=lambda: Regressor(), args=args, **data)
        for values in ({"weight_decay": 0.1}, {"learning_rate": 0.5}, {"r": 3.0}):
            assert len(runs) == 1
            trainer.hyperparameter_search(lambda trial, values=values: values, n_trials=2)
        return seen

    assert ranks.agreed(body, 1) == [(0.08, 2.0)] * 2 + [(0.5, 2.0)] * 2 + [(0.08, 6.0)] * 2
