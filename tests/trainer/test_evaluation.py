"""Each row once and in order, and the exact mean loss."""

import math
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DistributedSampler

import toys
from harness import wait_for
from hf_ddp_ext import optimize
from hf_ddp_ext.trainer.evaluation.eval_batches import BLIND_TO_PADDING
from toys import Regressor, Stream, close_to, collate, points, sentences, trainer


@pytest.mark.sampled
@pytest.mark.parametrize("rows", [1, 11, 150])
@pytest.mark.parametrize("kind", ["indexed", "drop_last", "split_batches", "dispatched", "strided", "sampler"])
def test_predictions_equal_one_process(ranks, kind, rows):
    data = points(rows)

    def body(rank):
        given = {
            "drop_last": {"dataloader_drop_last": True},
            "split_batches": {"accelerator_config": {"split_batches": True}, "per_device_eval_batch_size": 6},
            "dispatched": {"per_device_eval_batch_size": 1},
            "strided": {"accelerator_config": {"dispatch_batches": False}},
        }.get(kind, {})
        tested = trainer(**given)
        if kind == "sampler":
            tested.get_test_dataloader = lambda rows: toys.loader(rows, sampler=DistributedSampler(rows, shuffle=False))
        output = tested.predict(Stream(data) if kind in ("dispatched", "strided") else data)
        return output.predictions.tolist(), output.label_ids.tolist(), output.metrics

    predictions, labels, metrics = ranks.agreed(body, 3)
    expected = Regressor()(**collate(data))
    assert predictions == close_to(expected["logits"].tolist()) and labels == collate(data)["labels"].tolist()
    assert metrics["test_loss"] == close_to(expected["loss"].item())


@pytest.mark.parametrize(("labels", "build"), [("tokens", toys.language_model), ("target", toys.translator)])
def test_token_losses_are_a_mean_over_tokens(ranks, labels, build):
    rows = sentences(13, 0, labels)
    loss = ranks.agreed(
        lambda rank: trainer(build(), evaluation=rows, per_device_eval_batch_size=2).evaluate()["eval_loss"], 3
    )
    assert loss == close_to(build()(**collate(rows)).loss.item())


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list, Stream])
def test_generation_returns_each_row_in_order(ranks, kind):
    rows = sentences(11, 0, "target")

    def body(rank, size):
        settings = {"predict_with_generate": True, "per_device_eval_batch_size": size, "generation_max_length": 5}
        output = trainer(toys.translator(), transformers.Seq2SeqTrainer, **settings).predict(kind(rows))
        return [[[token for token in row if token > 0] for row in part.tolist()] for part in output[:2]]

    made, labels = ranks.agreed(lambda rank: body(rank, 2), 3)
    assert labels == [row["labels"] for row in rows]
    assert made == ranks.agreed(lambda rank: body(rank, 1), 1)[0]


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [*BLIND_TO_PADDING, "convbert"])
def test_a_classifier_is_evaluated_by_length_only_if_padding_cannot_change_its_results(ranks, kind):
    def body(rank, stock):
        config = transformers.AutoConfig.for_model(kind, vocab_size=20, pad_token_id=0, initializer_range=0.3)
        config.update({"hidden_size": 8, "embedding_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2})
        transformers.set_seed(0)
        model, seen, padding = transformers.AutoModelForSequenceClassification.from_config(config), [], []
        model.register_forward_pre_hook(
            lambda _, args, batch: None if model.training else padding.append(int(batch["input_ids"].eq(0).sum())),
            with_kwargs=True,
        )
        options = {
            "data_collator": toys.padding_collator(),
            "compute_metrics": lambda outputs: seen.append(outputs) or {},
        }
        data = {"train": sentences(16), "evaluation": sentences(23, 100)}
        tested = trainer(model, stock=stock, options=options, max_steps=2, learning_rate=0, **data | toys.EVALUATING)
        tested.train()
        return seen[0].predictions.ravel().tolist(), seen[0].label_ids.tolist(), sum(padding)

    expected, labels, padding = ranks.agreed(lambda rank: body(rank, True), 1)
    results = ranks.run(lambda rank: body(rank, False))
    assert results[0][:2] == (close_to(expected), labels)
    assert (results[0][2] + results[1][2] < padding) == (kind != "convbert")


def test_outputs_may_differ_in_any_dimension(ranks):
    class Square(Regressor):
        def forward(self, x, labels, row):
            side = 1 + int(row[0]) // 4
            return super().forward(x, labels) | {"grid": row[:, None, None].expand(-1, side, side + 1)}

    def body(rank):
        seen = []
        settings = {"include_for_metrics": ["inputs", "loss"], "eval_accumulation_steps": 1}
        model = Square()
        model.main_input_name = "x"
        trainer(
            model, evaluation=points(10), options={"compute_metrics": lambda p: seen.append(p) or {}}, **settings
        ).evaluate()
        return seen[0].predictions[1].tolist(), seen[0].inputs.shape, seen[0].losses.shape

    grid, inputs, losses = ranks.agreed(body)
    assert np.shape(grid) == (10, 3, 4) and (inputs, losses) == ((10, 3), (10,))
    assert grid[1] == [[1, 1, -100, -100], [-100] * 4, [-100] * 4] and grid[9] == [[9] * 4] * 3


def test_batch_metrics_see_each_row_once_while_evaluation_runs(ranks):
    def body(rank):
        seen, ends, forwards = [], [], []

        def metrics(prediction, compute_result):
            assert torch.is_tensor(prediction.predictions)
            seen.extend(prediction.label_ids.tolist())
            ends.append((compute_result, len(forwards)))
            return {"rows": len(seen)} if compute_result else None

        model = Regressor(spy=lambda *_: forwards.append(1))
        tested = trainer(model, evaluation=points(101), options={"compute_metrics": metrics}, batch_eval_metrics=True)
        assert tested.evaluate()["eval_rows"] == 101
        assert ends[0][1] < len(forwards), "all outputs were held until the end"
        return seen, [last for last, _ in ends]

    assert ranks.agreed(body) == (collate(points(101))["labels"].tolist(), [False] * 12 + [True])


def test_ranks_do_not_wait_for_each_other_between_batches(ranks):
    def body(rank):
        def spy(hidden, row):
            if 0 in row:
                wait_for(Path("last").exists, 20)
            if 79 in row:
                Path("last").touch()

        return trainer(Regressor(spy=spy), evaluation=points(80)).evaluate()["eval_loss"]

    assert ranks.agreed(body) == close_to(Regressor()(**collate(points(80)))["loss"].item())


@pytest.mark.parametrize("by_node", [False, True])
def test_a_datasets_stream_of_several_files_is_not_split_twice(ranks, by_node):
    def body(rank):
        stream = datasets.Dataset.from_list(sentences(16, 0, "tokens")).to_iterable_dataset(4)
        stream = split_dataset_by_node(stream, rank, 2) if by_node else stream
        labels = (
            trainer(toys.language_model(), accelerator_config={"dispatch_batches": False}, per_device_eval_batch_size=3)
            .predict(stream)
            .label_ids
        )
        return [[token for token in row if token > 0] for row in labels.tolist()]

    got, expected = ranks.agreed(body), [row["labels"] for row in sentences(16, 0, "tokens")]
    assert sorted(got) == sorted(expected) and (by_node or got == expected)


def test_a_nan_batch_is_left_out_only_where_stock_does_so_and_never_in_a_trial(ranks):
    def loss(diverges, stock=False):
        def spy(hidden, row):
            if diverges and 0 in row:
                toys.fire()
                hidden.fill_(math.nan)

        return trainer(Regressor(spy=spy), stock=stock, evaluation=points(24)).evaluate()["eval_loss"]

    def body(rank):
        study = optimize(lambda trial: loss(diverges=trial.number == 0), 2, direction="minimize")
        return [trial.state.name for trial in study.trials], loss(True), loss(True, stock=True)

    for states, ours, stock in ranks.run(body, 3):
        assert states == ["FAIL", "COMPLETE"]
        assert ours == pytest.approx(stock, abs=1e-5, nan_ok=True)
    assert toys.fired_at(ranks.folder)
