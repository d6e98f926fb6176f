"""`hf_ddp_ext.tune`, in the user's own process."""

import gc
import json
import os
import weakref

import pytest
import torch
from transformers import Trainer, TrainingArguments

import hf_ddp_ext
import toys
from hf_ddp_ext.errors import SearchRefused, StudyRefused


def build(rate=2e-3, model=None, callbacks=(), **changes):
    settings = toys.SGD | {"max_steps": 24, "per_device_eval_batch_size": 80} | changes
    args = toys.arguments(TrainingArguments, learning_rate=rate, **settings)
    model = toys.Regressor(seed=None) if model is None else model
    return Trainer(model, args, None, toys.points(32), toys.points(160, 500), callbacks=list(callbacks))


@pytest.mark.sampled
@pytest.mark.parametrize(("count", "size"), [(1, None), (2, None), (2, 1)])
def test_it_mends_a_rate_with_one_model_at_a_time_and_leaves_the_folder_to_the_last_training(ranks, count, size):
    def body(rank):
        models, alive, saved = [], [], []

        def make_trainer():
            alive.append(sum(each() is not None for each in models))
            saved.append(os.path.isdir("out/checkpoint-24"))
            trainer = build(save_strategy="steps")
            models.append(weakref.ref(trainer.model))
            return trainer

        gc.disable()
        result = hf_ddp_ext.tune(make_trainer, ranks_per_trial=size)
        loss = result.trainer.evaluate()["eval_loss"]
        return result.verdict.outcome, result.values, loss, result.study.best_value, max(alive), any(saved)

    outcome, values, loss, best, most_alive, was_saved = ranks.agreed(body, count, deadline=200)
    assert outcome == "better"
    assert 0.03 < values["learning_rate"] < 0.7
    assert loss == toys.close_to(best)
    assert (most_alive, was_saved) == (0, False)
    assert os.listdir(ranks.folder / "out") == ["checkpoint-24"]
    assert json.loads((ranks.folder / "hf-ddp-studies/make_trainer/result.json").read_text())["values"] == values


def test_the_same_model_each_time_is_refused_before_it_is_trained(ranks):
    def body(rank):
        model = toys.Regressor()
        with pytest.raises(SearchRefused, match="the same model each time"):
            hf_ddp_ext.tune(lambda: build(model=model))
        return toys.weights(model) == toys.weights(toys.Regressor())

    assert ranks.agreed(body, 1)


def test_it_goes_on_after_an_interruption_and_refuses_other_arguments(ranks):
    def body(rank, interrupts):
        built = []

        def make_trainer():
            built.append(True)
            stop = toys.at_step(3, lambda: interrupts and len(built) == 4 and toys.fail(KeyboardInterrupt()))
            return build(callbacks=[stop], weight_decay=decay)

        decay = 0.0
        if interrupts:
            with pytest.raises(KeyboardInterrupt):
                hf_ddp_ext.tune(make_trainer)
            return None
        result = hf_ddp_ext.tune(make_trainer, no_final_run=True)
        decay = 0.1
        with pytest.raises(StudyRefused, match="weight_decay"):
            hf_ddp_ext.tune(make_trainer)
        return [trial.state.name for trial in result.study.trials][:4], result.trainer

    ranks.run(lambda rank: body(rank, True), 1)
    assert toys.fired_at(ranks.folder)
    assert ranks.agreed(lambda rank: body(rank, False), 1) == (["COMPLETE", "COMPLETE", "FAIL", "COMPLETE"], None)


def test_an_optimizer_that_the_trainer_is_given_has_all_its_rates_scaled(ranks):
    def make_trainer():
        trainer = build()
        layers = [(trainer.model.first, 1e-3), (trainer.model.last, 2e-3)]
        trainer.optimizer = torch.optim.SGD([{"params": each.parameters(), "lr": rate} for each, rate in layers])
        return trainer

    def body(rank):
        result = hf_ddp_ext.tune(make_trainer)
        return result.values["learning_rate"], [group["lr"] for group in result.trainer.optimizer.param_groups]

    rate, rates = ranks.agreed(body, 1)
    assert rate > 0.02
    assert rates == pytest.approx([rate, 2 * rate])


CELL = """
import hf_ddp_ext, test_tuning
from transformers.utils import logging
def make_trainer():
    return test_tuning.build(disable_tqdm=False)
"""
LAUNCHED = """
import accelerate, toys
from harness import free_port
def work():
    result = hf_ddp_ext.tune(make_trainer, budget=6, study_name="launched")
    best = toys.searcher().hyperparameter_search(toys.rate_space, n_trials=2)
    with open(f"rank-{result.trainer.args.process_index}", "w") as file:
        print(result.trainer.args.world_size, result.values, best, file=file)
accelerate.notebook_launcher(work, num_processes=2, use_port=str(free_port()))
"""


def in_a_kernel(folder, *cells):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    # The kernel sends text at intervals, so the number of pieces would depend on the clock.
    place = {"metadata": {"path": str(folder)}}
    nbclient.NotebookClient(notebook, timeout=400, resources=place, coalesce_streams=True).execute()
    return notebook.cells[-1].outputs


@pytest.mark.slow
def test_in_a_real_kernel_there_is_one_table_and_the_result_has_a_plot(tmp_path):
    outputs = in_a_kernel(tmp_path, CELL, "hf_ddp_ext.tune(make_trainer, no_final_run=True)")
    (tmp_path / "outputs.json").write_text(json.dumps(outputs))
    pages = [output["data"].get("text/html", "") for output in outputs if "data" in output]
    assert sum("<table" in page for page in pages) == 1
    assert "better than yours" in pages[-1]
    assert pages[-1].count("<circle") >= 3
    assert len(outputs) <= 4
    assert sum(output.get("text", "").count("\n") for output in outputs) <= 12


@pytest.mark.slow
def test_under_notebook_launcher(tmp_path):
    in_a_kernel(tmp_path, CELL, LAUNCHED)
    (text,) = {(tmp_path / f"rank-{rank}").read_text() for rank in range(2)}
    assert text.startswith("2 {'learning_rate'")
