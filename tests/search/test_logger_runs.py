"""Each trial is one run in a logger, however often it pauses. W&B is the real package, offline."""

import pytest

import sweeps
import toys
from hf_ddp_ext import PruningCallback, optimize

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
MLFLOW = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
RATES = [0.2, 0.1, 0.01, 0.001]


def runs_in(folder, logger):
    """Offline, W&B writes a folder for each part of a run, and joins those with one id when they are synced."""
    if logger == "wandb":
        return {path.name for path in folder.rglob("run-*.wandb")}
    if logger == "mlflow":
        return {path.parent.name for path in folder.glob("mlruns/0/*/metrics")}
    return {path.parent for path in folder.rglob("events.out*")}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["sweep", "hyperparameter_search", "optimize"])
@pytest.mark.parametrize("logger", ["tensorboard", "wandb", pytest.param("mlflow", marks=pytest.mark.lab)])
@pytest.mark.long_cases("(wandb|mlflow)-sweep")
def test_a_trial_that_pauses_has_one_run(ranks, logger, way):
    settings = {"report_to": logger, "max_steps": 8, "logging_strategy": "steps", "logging_steps": 1}
    env = OFFLINE | MLFLOW | {"MLFLOW_TRACKING_URI": (ranks.folder / "mlruns").as_uri()}

    def objective(trial):
        callbacks = [PruningCallback(trial, "eval_loss")]
        trainer = toys.trainer(callbacks=callbacks, learning_rate=RATES[trial.number], **settings)
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    def body(rank):
        if way == "optimize":
            return optimize(objective, 4, scheduler="halving").best_trial.number
        space = lambda trial: {"learning_rate": RATES[trial.number]}  # noqa: E731
        return toys.searcher(**settings).hyperparameter_search(space, n_trials=4, scheduler="halving").run_id

    if way == "sweep":
        script = [f"SETTINGS |= {settings}", sweeps.TRAIN, "trainer.evaluate()"]
        text = sweeps.grid({"learning_rate": RATES})
        assert "pauses" in sweeps.sweep_script(
            ranks, *script, text=text, flags=["--scheduler=halving", "--no-final-run"], env=env
        )
    else:
        ranks.run(body, 1, env=env, deadline=200)
    assert len(runs_in(ranks.folder, logger)) == 4


@pytest.mark.slow
def test_a_script_that_runs_its_own_wandb_sweep(ranks):
    script = """
import wandb
def main():
    with wandb.init(config={"step_size": 0.5}):
        trainer = toys.trainer(stock=True, learning_rate=wandb.config["step_size"], **toys.SGD)
        trainer.train()
        wandb.log({"quality": -trainer.evaluate()["eval_loss"]})
wandb.agent(wandb.sweep({"method": "random"}), main, count=50)
"""
    text = sweeps.grid({"step_size": [0.001, 0.2]}, metric={"name": "quality", "goal": "maximize"})
    assert "step_size  goes to wandb.config" in sweeps.sweep_script(ranks, script, text=text, env=OFFLINE)
    study = sweeps.study(ranks)
    assert study.best_params == {"step_size": 0.2} and study.best_value < 0
    assert len(runs_in(ranks.folder, "wandb")) == 3  # two trials and the final run


@pytest.mark.slow
def test_nothing_is_logged_into_a_trials_run_after_the_search(ranks):
    def body(rank):
        import wandb

        trainer = toys.searcher(report_to="wandb")
        trainer.hyperparameter_search(toys.rate_space, n_trials=2)
        of_trials = runs_in(ranks.folder, "wandb")
        trainer.evaluate()
        return len(of_trials), f"run-{wandb.run.id}.wandb" in of_trials

    assert ranks.agreed(body, 1, env=OFFLINE) == (2, False)
