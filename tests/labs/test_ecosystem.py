"""Other libraries' trainers and loggers, and options that change how the model runs."""

import json
import subprocess
import sys

import datasets
import optuna
import pytest
import torch

import lab
import toys
from commands import PROJECT, SCRIPT, TRAINING, UNEDITED, Command, result_in, results_in, succeed
from harness import free_port
from hf_ddp_ext import DDPArgumentsMixin, DDPCallback
from toys import close_to, save_tiny, weights

WORDS = ["the", "door", "is", "on", "my", "lights", "will", "play"]
SETTINGS = toys.DEFAULTS | toys.EVALUATING | {"use_cpu": True, "bf16": False, "max_steps": 4}


def text(n):
    return " ".join(WORDS[(n + place * place) % 8] for place in range(2 + n % 5))


def pruned_search(trainer):
    space = lambda trial: {"learning_rate": 1e-9 if trial.number else 0.02}  # noqa: E731
    trainer.hyperparameter_search(space, lambda metrics: metrics["eval_loss"], 3, pruner=optuna.pruners.MedianPruner(1))
    return toys.states(trainer)


def test_trl_trains_on_uneven_shards_like_one_process_and_searches_lora_ranks(ranks):
    lab.need_modules("trl", "peft")
    folder = save_tiny(toys.language_model(), ranks.folder / "tiny")
    shards = [[{"text": text(n)} for n in range(7)], [{"text": text(n)} for n in range(7, 9)]]

    def build(rows, model_init=None, **changes):
        import trl

        class Config(DDPArgumentsMixin, trl.SFTConfig):
            pass

        data, evaluation = (datasets.Dataset.from_list(each) for each in (rows, shards[0]))
        trainer = trl.SFTTrainer(
            folder, Config(**SETTINGS | changes), train_dataset=data, eval_dataset=evaluation, callbacks=[DDPCallback()]
        )
        trainer.model_init = model_init  # SFTTrainer does not take it as an argument
        return trainer

    def train(rows, size):
        trainer = build(
            rows,
            per_device_train_batch_size=size,
            ddp_presharded_data=True,
            train_sampling_strategy="sequential",
            **toys.SGD,
        )
        trainer.train()
        return weights(trainer.model), trainer.evaluate()["eval_loss"]

    def search(rank):
        import trl
        from peft import LoraConfig

        def model_init(trial):
            """SFTTrainer changes the model that it is built with, so each trial's comes from one too."""
            adapter = LoraConfig(r=trial.suggest_int("r", 1, 4) if trial else 2, task_type="CAUSAL_LM")
            rows = datasets.Dataset.from_list(shards[0])
            return trl.SFTTrainer(
                folder, trainer.args, train_dataset=rows, eval_dataset=rows, peft_config=adapter
            ).model

        trainer = build(shards[0] * 3, model_init, **toys.KEEPING_BEST)
        return pruned_search(trainer), weights(trainer.model)

    merged = [row for batch in toys.global_batches(shards, 4) for row in batch]
    together = ranks.agreed(lambda rank: train(shards[rank], 4))
    alone = ranks.agreed(lambda rank: train(merged, 6), 1)
    assert together == (close_to(alone[0]), close_to(alone[1]))
    assert ranks.agreed(search)[0] == ["COMPLETE", "PRUNED", "PRUNED"]


def test_sentence_transformers_trains_like_stock_and_searches(ranks):
    lab.need_modules("sentence_transformers")
    folder = save_tiny(toys.classifier().bert, ranks.folder / "tiny")
    pairs = {"anchor": [text(n) for n in range(32)], "positive": [text(n + 8) for n in range(32)]}

    def build(stock=False, **changes):
        import sentence_transformers as st
        from sentence_transformers.losses import MultipleNegativesRankingLoss

        class Arguments(DDPArgumentsMixin, st.SentenceTransformerTrainingArguments):
            pass

        args = (st.SentenceTransformerTrainingArguments if stock else Arguments)(**SETTINGS | changes)
        data = datasets.Dataset.from_dict(pairs)
        return st.SentenceTransformerTrainer(
            model_init=lambda: st.SentenceTransformer(folder, device="cpu"),
            loss=lambda model: MultipleNegativesRankingLoss(model),
            args=args,
            train_dataset=data,
            eval_dataset=data,
            callbacks=[] if stock else [DDPCallback()],
        )

    def train(stock):
        trainer = build(stock)
        trainer.train()
        return weights(trainer.model)

    def search(rank):
        """Its loss holds a model, which must be each trial's own, and the best one afterwards."""
        trainer = build(**toys.KEEPING_BEST)
        untrained, states = trainer.evaluate()["eval_loss"], pruned_search(trainer)
        scores = [min(trial.intermediate_values.values()) for trial in toys.study_of(trainer).trials]
        return untrained, states, scores, trainer.evaluate()["eval_loss"]

    assert ranks.agreed(lambda rank: train(False)) == close_to(ranks.agreed(lambda rank: train(True)))
    untrained, states, scores, kept = ranks.agreed(search)
    assert states == ["COMPLETE", "PRUNED", "PRUNED"]
    assert scores == close_to([kept, untrained, untrained]) and kept < untrained - 0.05


def test_mlflow_has_one_finished_run_for_each_trial(ranks):
    lab.need_modules("mlflow")

    def body(rank):
        import mlflow

        states = pruned_search(toys.searcher(report_to="mlflow"))
        runs = mlflow.search_runs(output_format="list", order_by=["start_time"])
        return states, [(run.info.run_name, run.info.status) for run in runs]

    env = {
        "MLFLOW_TRACKING_URI": (ranks.folder / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    assert ranks.run(body, env=env)[0] == (
        ["COMPLETE", "PRUNED", "PRUNED"],
        [(f"run-{n}", "FINISHED") for n in range(3)],
    )


def test_torch_compile_with_uneven_shards(ranks):
    lab.need_programs("g++")
    shards = [toys.points(12), toys.points(4, 100)]

    def body(rank):
        own = toys.with_loader(toys.loader(shards[rank]))
        trainer = toys.trainer(cls=own, max_steps=3, torch_compile=True, **toys.SGD)
        trainer.evaluate()
        trainer.train()
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return weights(trainer.model)

    assert ranks.agreed(body, deadline=400) == close_to(
        toys.reference(toys.Regressor(), toys.global_batches(shards, 4))[0]
    )


def test_notebook_launcher(ranks):
    def body(rank):
        from accelerate import notebook_launcher

        def cell():
            trainer = toys.searcher(dataloader_num_workers=1)
            summary = f"{trainer.args.world_size} {pruned_search(trainer)}"
            (ranks.folder / f"result-{trainer.args.process_index}").write_text(summary)

        notebook_launcher(cell, num_processes=2, use_port=str(free_port()))

    ranks.run(body, 1)
    assert results_in(ranks.folder) == (2, "2 ['COMPLETE', 'PRUNED', 'PRUNED']")


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
@pytest.mark.long
def test_a_new_environment_outside_the_checkout(tmp_path, source):
    lab.need_programs("git")
    python = tmp_path / "env" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    target = f"git+{PROJECT.as_uri()}"
    if source == "wheel":
        succeed([python, "-m", "pip", "wheel", "-q", "--no-deps", PROJECT], tmp_path)
        (target,) = tmp_path.glob("*.whl")
    same_torch = f"torch=={torch.__version__.split('+')[0]}"
    succeed([python, "-m", "pip", "install", "-q", "--no-compile", same_torch, target], tmp_path, deadline=1200)
    alone = {"PYTHONPATH": None}
    assert "No problems found" in succeed([python.with_name("hf-ddp"), "doctor"], tmp_path, alone)
    succeed([python.with_name("hf-ddp"), "launch", "--nproc-per-node", "2", SCRIPT, "search"], tmp_path, alone)
    assert results_in(tmp_path)[1].startswith("2 ranks COMPLETE FAIL COMPLETE PRUNED")
    if source == "wheel":
        (tmp_path / "sweep.yaml").write_text("method: grid\nparameters: {width: {values: [2, 3]}}")
        words = ["sweep", "--nproc-per-node", "2", "sweep.yaml", UNEDITED, *TRAINING, "--output_dir=swept"]
        output = succeed([python.with_name("hf-ddp"), *words], tmp_path, alone, deadline=400)
        assert "Best: trial 1" in output and result_in(tmp_path / "swept")["width"] == 3
        cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None, "source": NOTEBOOK}
        notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [cell]}
        (tmp_path / "train.ipynb").write_text(json.dumps(notebook))
        tune = [python.with_name("hf-ddp"), "tune", "--budget=6", "train.ipynb"]
        without_extra = Command(tune, tmp_path, alone)
        assert without_extra.wait() == 2
        assert "hf_ddp_ext[notebooks]" in without_extra.output
        succeed([python, "-m", "pip", "install", "-q", f"{target}[notebooks]"], tmp_path, deadline=600)
        assert "Its model: final" in succeed(tune, tmp_path, alone, deadline=400)
    assert list(tmp_path.glob("env/lib/*/site-packages/hf_ddp_ext/py.typed"))


NOTEBOOK = """
%pip install transformers
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
config = BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
rows = [{"input_ids": [1 + n % 2, n % 5, n % 7], "labels": n % 2} for n in range(64)]
args = TrainingArguments("out", learning_rate=1e-3, report_to="none", save_strategy="no")
trainer = Trainer(BertForSequenceClassification(config), args, train_dataset=rows[:48], eval_dataset=rows[48:])
trainer.train()
trainer.save_model("final")
"""
