"""With no direction given, a score for which higher is better is never minimized."""

import optuna
import pytest

import toys
from hf_ddp_ext import PruningCallback, optimize
from hf_ddp_ext.search import goals
from toys import SGD, searcher, study_of

RATES = [1e-5, 0.2, 1e-4]


def rates(trial):
    return {"learning_rate": trial.suggest_float("learning_rate", *[RATES[trial.number % 3]] * 2)}


def measuring(*rising, **falling):
    """Return a trainer's options. Each metric in `rising` is highest for the best model."""

    def compute_metrics(outputs):
        error = float(abs(outputs.predictions - outputs.label_ids).mean())
        return dict.fromkeys(rising, 1 / (1 + error)) | dict.fromkeys(falling, error)

    return {"compute_metrics": compute_metrics}


@pytest.mark.parametrize(
    ("higher", "names"),
    [
        (True, "eval_accuracy eval_f1_macro rougeL eval_mIoU eval_matthews_correlation eval_rewards/margins ndcg@10"),
        (False, "eval_loss eval_dice_loss eval_wer eval_RMSE perplexity eval_error_rate eval_accuracy_loss"),
        (None, "eval_score eval_gen_len eval_mapping eval_answer eval_vaccine"),
    ],
)
def test_names(higher, names):
    assert {name: goals.by_name(name) for name in names.split()} == dict.fromkeys(names.split(), higher)


@pytest.mark.parametrize(
    ("score", "higher"),
    [(0.8125, True), (81.25, True), (0.812, True), (-0.8125, False), (0.1875, False), (-0.37, True), (0.123, None)],
)
def test_a_score_is_recognized_in_its_usual_forms(score, higher):
    metrics = [(goals.of_metric("eval_accuracy"), float("0.8125")), (goals.of_metric("eval_loss"), 0.37)]
    assert goals.of_value(score, [metrics]).higher_is_better is higher


def test_hyperparameter_search_follows_the_metric(ranks):
    def body(rank):
        def winner(options, settings=None, **given):
            trainer = searcher(options=options, **SGD | (settings or {}))
            trainer.evaluate()  # which leaves a timing among the metrics
            return trainer.hyperparameter_search(rates, n_trials=3, ranks_per_trial=1, **given).run_id

        chosen = {"metric_for_best_model": "quality"}
        pick = lambda name: {"compute_objective": lambda metrics: metrics[name]}  # noqa: E731
        assert winner(measuring("accuracy")) == "1"
        assert winner(measuring("accuracy", "f1"), storage="study.log") == "1"
        assert winner(measuring("accuracy", wer=True), storage="sqlite:///study.db", **pick("eval_accuracy")) == "1"
        assert winner(measuring("accuracy", wer=True), **pick("eval_wer")) == "1"
        assert winner(measuring("quality"), chosen) == "1"
        assert winner(measuring("accuracy"), {"max_steps": 16}, scheduler="halving") == "1"
        assert winner(measuring(score_delta=True), pruner=optuna.pruners.NopPruner()) == "1"
        assert winner(measuring("quality")) == "0", "nothing is known of it"
        assert winner(measuring("accuracy"), direction="minimize") == "0"

    ranks.run(body)
    assert ranks.output.count("The search maximizes eval_accuracy + eval_f1.") == 1
    assert "The search minimizes eval_score_delta." in ranks.output
    for storage in (f"sqlite:///{ranks.folder}/study.db", toys.journal(ranks.folder / "study.log")):
        assert optuna.load_study(study_name=None, storage=storage).best_trial.number == 1


def test_signs_that_disagree_stop_the_first_trial_and_lose_nothing(ranks):
    def body(rank):
        for number, (options, settings) in enumerate(
            [(measuring("accuracy", wer=True), {}), (measuring(wer=True), {"metric_for_best_model": "wer"})]
        ):
            trainer = searcher(options=options, **SGD | settings)
            stored = {"storage": f"{number}.log", "load_if_exists": True, "max_trials": 1, "catch": ValueError}
            with pytest.raises(ValueError, match="direction='maximize'"):
                trainer.hyperparameter_search(toys.rate_space, **stored)
            first = study_of(trainer).trials[0].params
            assert (
                trainer.hyperparameter_search(toys.rate_space, direction="maximize", **stored).hyperparameters == first
            )

    ranks.run(body)


def test_a_stored_study_with_the_wrong_direction_is_refused(ranks):
    def body(rank):
        trainer = searcher(options=measuring("accuracy"))
        stored = {"storage": "study.log", "load_if_exists": True, "n_trials": 1}
        trainer.hyperparameter_search(rates, direction="minimize", **stored)
        with pytest.raises(ValueError, match=r"has the direction 'minimize'.*eval_accuracy would be maximized"):
            trainer.hyperparameter_search(rates, **stored)
        trainer.hyperparameter_search(rates, direction="minimize", **stored)
        return toys.states(trainer)

    assert ranks.agreed(body) == ["COMPLETE"] * 2


def test_optimize_follows_what_the_objective_returns(ranks):
    def body(rank):
        def winner(score, watched=None, **given):
            def objective(trial):
                callbacks = [PruningCallback(trial, watched)] if watched else []
                settings = rates(trial) | SGD | toys.EVALUATING
                trainer = toys.trainer(options=measuring("accuracy"), callbacks=callbacks, **settings)
                trainer.train()
                return score(trainer)

            return optimize(objective, 3, **given).best_trial.number

        accuracy = lambda trainer: trainer.evaluate()["eval_accuracy"]  # noqa: E731
        assert winner(accuracy) == 1
        assert winner(lambda trainer: 1 - accuracy(trainer), ranks_per_trial=1) == 1
        assert winner(lambda trainer: round(100 * accuracy(trainer), 2)) == 1
        assert winner(lambda trainer: trainer.predict(trainer.eval_dataset).metrics["test_accuracy"]) == 1
        assert winner(lambda trainer: max(each.get("eval_accuracy", 0) for each in trainer.state.log_history)) == 1
        assert winner(accuracy, "accuracy", scheduler="halving") == 1
        with pytest.raises(ValueError, match="goes the other way"):
            winner(accuracy, "loss", scheduler="halving")

    ranks.run(body)
