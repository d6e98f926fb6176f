"""A trial trains with the values drawn, its score is fair, and the model that comes back is the best trial's."""

import dataclasses

import pytest
import transformers
from optuna import pruners, samplers

import toys
from hf_ddp_ext import DDPCallback, DDPTrainingArguments
from toys import KEEPING_BEST, SGD, Regressor, close_to, points, rate_space, searcher, states, study_of


def fixed(**values):
    return lambda trial: {name: trial.suggest_categorical(name, [value]) for name, value in values.items()}


def holds(trainer, best):
    return trainer.evaluate()["eval_loss"] == close_to(best.objective)


def test_studies_that_share_a_folder_touch_only_their_own(ranks):
    def body(rank):
        for name, rate in (("a", 0.2), ("b", 1e-4), ("a", 0.2)):
            trainer = searcher(**KEEPING_BEST)
            options = {"storage": "study.log", "study_name": name, "load_if_exists": True, "keep_checkpoints": "best"}
            assert holds(trainer, trainer.hyperparameter_search(fixed(learning_rate=rate), max_trials=2, **options))

    ranks.run(body)
    assert sorted(path.name for path in ranks.folder.glob("out/*")) == ["run-0", "run-0-2"]


@pytest.mark.parametrize("size", [1, 2])
def test_trials_with_one_name_get_folders_of_their_own(ranks, size):
    def body(rank):
        trainer = searcher(**KEEPING_BEST)
        space = lambda trial: {"learning_rate": 0.1 / 10**trial.number}  # noqa: E731
        best = trainer.hyperparameter_search(space, n_trials=3, hp_name=lambda _: "same", ranks_per_trial=size)
        return best.run_id, holds(trainer, best)

    assert ranks.agreed(body) == ("0", True)
    assert sorted(path.name for path in ranks.folder.glob("out/*")) == ["same", "same-2", "same-3"]


@pytest.mark.sampled
@pytest.mark.parametrize("storage", ["study.log", "sqlite:///study.db"])
def test_tuples_in_a_grid_and_a_space_that_grows(ranks, storage):
    shapes = [(3, "narrow"), (9, "wide")]

    def body(rank, grows):
        def model_init(trial):
            shape = trial.suggest_categorical("shape", shapes) if trial else shapes[0]
            assert type(shape) is tuple
            return Regressor(shape[0])

        def space(trial):
            return {"learning_rate": trial.suggest_float("rate", 1e-9, 1e-8)} if grows else {}

        trainer = searcher(model_init, **KEEPING_BEST)
        options = {"n_trials": 1} if grows else {"sampler": samplers.GridSampler({"shape": shapes})}
        best = trainer.hyperparameter_search(space, storage=storage, load_if_exists=True, **options)
        assert holds(trainer, best) and best.hyperparameters["shape"] in shapes
        trainer.train(trial=best)
        return len(states(trainer)), holds(trainer, best)

    assert ranks.agreed(lambda rank: body(rank, False)) == (2, True)
    assert ranks.agreed(lambda rank: body(rank, True)) == (3, True)


def test_another_trainer_trains_again_with_the_best_values(ranks):
    def body(rank):
        build = lambda trial: Regressor(trial.suggest_int("width", 8, 30) if trial else 2)  # noqa: E731
        space = lambda trial: {"learning_rate": 10 ** trial.suggest_float("exponent", -2, -1)}  # noqa: E731
        best, again = searcher(build).hyperparameter_search(space, n_trials=2, ranks_per_trial=1), searcher(build)
        again.train(trial=best)
        assert holds(again, best) and again.args.learning_rate == toys.LR
        with pytest.raises(ValueError, match="'exponent' is no training argument"):
            again.train(trial=best._replace(hyperparameters=dict(best.hyperparameters)))

    ranks.run(body)


@pytest.mark.parametrize("name", ["per_device_train_batch_size", "gradient_accumulation_steps"])
def test_steps_are_those_of_the_unsearched_batch(ranks, name):
    def body(rank):
        trainer = searcher(
            max_steps=-1, num_train_epochs=2, eval_strategy="epoch", eval_on_start=True, train=points(44)
        )
        space = lambda trial: {name: [1, 2, 8][trial.number]}  # noqa: E731
        trainer.hyperparameter_search(space, n_trials=3, pruner=pruners.NopPruner())
        return [sorted(trial.intermediate_values) for trial in study_of(trainer).trials]

    assert ranks.agreed(body) == [[6, 12]] * 3


def test_an_evaluation_before_training_is_not_the_score(ranks):
    def body(rank):
        trainer = searcher(eval_strategy="no", eval_on_start=True, **SGD)
        best = trainer.hyperparameter_search(fixed(learning_rate=0.1), n_trials=1)
        untrained = searcher().evaluate()["eval_loss"]
        return holds(trainer, best) and best.objective != close_to(untrained)

    assert ranks.agreed(body)


def test_generation_config_reaches_each_trial_and_the_model_after(ranks):
    def body(rank):
        config = transformers.GenerationConfig(
            min_new_tokens=23, max_new_tokens=23, decoder_start_token_id=0, pad_token_id=0
        )
        widths, rows = [], toys.sentences(8, 0, "target")
        options = {"compute_metrics": lambda outputs: widths.append(outputs.predictions.shape[1]) or {}}
        settings = {"predict_with_generate": True, "generation_config": config, "max_steps": 2}
        trainer = searcher(
            toys.translator, cls=transformers.Seq2SeqTrainer, train=rows, evaluation=rows, options=options, **settings
        )
        trainer.hyperparameter_search(rate_space, n_trials=1)
        trainer.evaluate()
        return widths

    assert ranks.agreed(body) == [24, 24]


@pytest.mark.parametrize(
    ("use", "outcome"),
    [
        ("constructor", "refused"),
        ("never", "refused"),
        ("loss", "silent"),
        ("hp_space", "silent"),
        ("vars", "warned"),
        ("sometimes", "warned"),
    ],
)
def test_a_searched_field_that_changes_nothing_is_refused(ranks, use, outcome):
    def body(rank):
        @dataclasses.dataclass
        class Config(DDPTrainingArguments):
            beta: float = 1.0
            kind: str = "plain"

        class Theirs(toys.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, **unused):
                if use == "loss" or (use == "sometimes" and self.args.kind == "weighted"):
                    assert self.args.beta
                assert use != "vars" or vars(self.args)["beta"]
                return super().compute_loss(model, inputs, return_outputs)

        class Capturing(Theirs):
            def __init__(self, **options):
                super().__init__(**options)
                self.beta = self.args.beta

        def space(trial):
            values = {"beta": trial.suggest_float("beta", 2, 3)}
            return values | (fixed(kind="plain")(trial) if use == "sometimes" else {})

        def applying(trial):
            values = space(trial)
            trainer.beta = values["beta"]
            return values

        cls = Capturing if use in ("constructor", "hp_space") else Theirs
        data = {"train_dataset": points(16), "eval_dataset": points(4), "callbacks": [DDPCallback()]}
        trainer = cls(model_init=lambda: Regressor(), args=toys.arguments(Config, **KEEPING_BEST), **data)
        try:
            trainer.hyperparameter_search(applying if use == "hp_space" else space, n_trials=2, catch=ValueError)
        except ValueError as error:
            assert "'beta'" in str(error) and "hf_ddp_ext.optimize" in str(error) and states(trainer) == ["FAIL"]
            return "refused"
        return "silent"

    result = ranks.agreed(body)
    assert ("warned" if "nothing was seen to read" in ranks.output else result) == outcome
