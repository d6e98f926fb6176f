"""The user's loaders, collectives and processes behave as in stock, and where stock is wrong we are right."""

import collections
import itertools
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import harness
import toys
from toys import SGD, Regressor, Stream, close_to, collate, points, sentences, trainer, weights


def test_the_harness_notices_a_leak(ranks):
    def body(rank):
        from hf_ddp_ext.monitor.signals import on_sigterm

        body.left_open = on_sigterm(tuple, tuple)
        body.left_open.__enter__()
        sys.kept = body.left_open

    outcome = ranks.launch(body, 1)
    assert outcome.codes == [harness.LEAK_EXIT_CODE] and "SIGTERM handler" in outcome.output


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize("rows", [2, 7, 17])
def test_a_loss_may_gather_in_every_evaluation_batch(ranks, each_backend, kind, rows):
    def body(rank):
        gathered = []

        class Gathering(toys.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                gathered.extend(self.accelerator.gather_for_metrics(inputs["row"]).tolist())
                return super().compute_loss(model, inputs, return_outputs)

        output = trainer(cls=Gathering, per_device_eval_batch_size=3).predict(kind(points(rows)))
        return gathered, output.predictions.tolist(), output.metrics["test_loss"]

    expected = Regressor()(**collate(points(rows)))
    assert ranks.agreed(body, 3) == (
        list(range(rows)),
        close_to(expected["logits"].tolist()),
        close_to(expected["loss"].item()),
    )


def test_evaluation_keeps_no_view_of_a_batchs_outputs(ranks):
    def body(rank):
        alive = []

        def first_column(logits, labels):
            assert sum(each() is not None for each in alive) <= 1
            alive.append(weakref.ref((wide := logits[:, None].repeat(1, 50)).untyped_storage()))
            return wide[:, :1]

        return trainer(options={"preprocess_logits_for_metrics": first_column}).predict(points(20)).predictions.shape

    assert ranks.agreed(body) == (20, 1)


def test_labels_with_an_entry_for_each_row_come_back_in_order(ranks):
    class Detector(Regressor):
        def forward(self, x, labels):
            return super().forward(x, x[:, 0])

    def boxes(rows):
        return {
            "x": collate(rows)["x"],
            "labels": [{"boxes": torch.full([row["row"] % 3, 4], row["row"])} for row in rows],
        }

    def body(rank):
        tested = trainer(Detector(), options={"data_collator": boxes}, remove_unused_columns=False)
        return [each["boxes"].tolist() for each in tested.predict(points(14)).label_ids]

    assert ranks.agreed(body, 3) == [[[row] * 4] * (row % 3) for row in range(14)]


def test_a_batch_without_labels_does_not_spoil_a_loss_written_by_hand(ranks):
    from differential import Tagger

    shards = [
        sentences(8, 0, "tokens"),
        [row | {"labels": [-100] * len(row["labels"])} for row in sentences(8, 50, "tokens")],
    ]

    def masked(rows):
        batch = collate(rows)
        return batch | {"attention_mask": batch["labels"].ne(-100)}

    def body(rank):
        own = toys.with_loader(torch.utils.data.DataLoader(shards[rank], 4, collate_fn=masked))
        trained = trainer(Tagger(False, 0), own, max_steps=2, **SGD)
        trained.train()
        return weights(trained.model)

    assert ranks.agreed(body) == close_to(toys.reference(Tagger(False, 0), toys.global_batches(shards[:1], 4))[0])


def test_ranks_that_draw_random_numbers_still_cut_one_order(ranks):
    def body(rank):
        seen = []

        def noisy(rows):
            torch.rand(1 + rank)
            return collate(rows)

        class Permuting(toys.Trainer):
            def _get_train_sampler(self, *unused):
                return torch.utils.data.SubsetRandomSampler(range(24))

        model = Regressor(spy=toys.learning_from(seen))
        trainer(model, Permuting, options={"data_collator": noisy}, train=points(24)).train()
        return seen

    seen = ranks.run(body, 3)
    for first in (0, 8, 16):
        assert sorted(row for rows in seen for row in rows[first : first + 8]) == list(range(24))


def test_an_endless_loader_ends_its_epochs_at_its_length(ranks):
    def body(rank, stock):
        class Endless:
            def __len__(self):
                return 3

            def __iter__(self):
                return itertools.cycle(toys.loader(points(20, 100 * rank)))

        trained = trainer(cls=toys.with_loader(Endless()), stock=stock, max_steps=-1, num_train_epochs=2)
        return trained.train().global_step, weights(trained.model)

    assert ranks.agreed(lambda rank: body(rank, False)) == ranks.agreed(lambda rank: body(rank, True))


def test_persistent_workers_last_through_all_epochs_and_evaluations(ranks):
    def body(rank):
        def noting(rows):
            Path(f"worker-{rank}-{torch.multiprocessing.current_process().pid}").touch()
            return collate(rows)

        settings = toys.EVALUATING | {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
        trainer(options={"data_collator": noting}, train=points(16), **settings).train()

    ranks.run(body)
    assert len(list(ranks.folder.glob("worker-0-*"))) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
def test_a_workers_own_child_can_be_terminated(ranks):
    def terminating(rows):
        child = subprocess.Popen(["sleep", "60"])
        child.terminate()
        assert child.wait(5) == -signal.SIGTERM
        return collate(rows)

    ranks.run(
        lambda rank: trainer(options={"data_collator": terminating}, dataloader_num_workers=1).train().global_step, 1
    )


def test_get_resumed_dataloader_is_given_the_loader_and_the_count_as_in_stock(ranks):
    def body(rank, stock):
        asked, seen = [], []

        class Asked(toys.Trainer):
            def get_resumed_dataloader(self, dataloader, num_batches):
                asked.append((len(dataloader), num_batches))
                return super().get_resumed_dataloader(dataloader, num_batches)

        settings = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 2, "stock": stock}
        trainer(train=points(96), **settings).train()
        trainer(Regressor(spy=toys.learning_from(seen)), Asked, train=points(96), **settings).train("out/checkpoint-2")
        return asked, seen

    if not hasattr(toys.Trainer, "get_resumed_dataloader"):
        pytest.skip("this transformers has no such method")
    assert ranks.run(lambda rank: body(rank, False)) == ranks.run(lambda rank: body(rank, True))


@pytest.mark.slow
def test_a_slow_sender_is_no_deadlock_and_a_slow_stream_no_hang(ranks):
    def body(rank):
        def hand_over():
            if rank == 2:
                time.sleep(6)
                dist.send(torch.ones(1), 0)
            elif rank == 0:
                dist.recv(torch.zeros(1), 2)

        class Slow(Stream):
            def __iter__(self):
                return (time.sleep(0.04) or row for row in self.rows)

        trainer(callbacks=[toys.at_step(2, hand_over)]).train()
        return len(trainer(ddp_hang_timeout=2).predict(Slow(points(110))).label_ids)

    assert ranks.agreed(body, 3) == 110


def test_an_error_reaches_ranks_inside_any_collective(ranks, each_backend):
    def body(rank):
        def gather(hidden, row):
            if rank == 1 and trained.state.global_step == 2:
                toys.fail(KeyError("bad row"))
            dist.all_gather_into_tensor(hidden.new_zeros(3), hidden.new_zeros(1))

        trained = trainer(Regressor(spy=gather))
        with pytest.raises(KeyError, match="bad row"):
            trained.train()
        trained.model.spy = None
        trained.model.load_state_dict(Regressor().state_dict())  # an aborted step may have left anything there
        trained.train()
        return weights(trained.model)

    ranks.agreed(body, 3)
    assert toys.fired_at(ranks.folder)


def test_a_named_adapter_ends_with_its_best_weights(ranks):
    peft = pytest.importorskip("peft")

    def body(rank):
        model = peft.get_peft_model(toys.classifier(), peft.LoraConfig(target_modules=["query"]), adapter_name="mine")
        scores, at_best = iter([2, 1, 0]), []
        settings = toys.KEEPING_BEST | {"metric_for_best_model": "score", "label_names": ["labels"]}
        note = toys.at_step(2, lambda: at_best.extend(weights(model)))
        options = {"compute_metrics": lambda _: {"score": next(scores)}}
        last = toys.at_step(6, lambda: pytest.fail("nothing was learnt") if weights(model) == at_best else None)
        trainer(
            model, callbacks=[note, last], options=options, train=sentences(40), evaluation=sentences(4), **settings
        ).train()
        return weights(model) == at_best

    assert ranks.agreed(body)


def test_the_best_weights_are_held_although_no_save_was_due_at_their_step(ranks):
    def body(rank):
        scores, seen = iter([3, 2, 1]), {}
        settings = toys.KEEPING_BEST | {"metric_for_best_model": "score", "save_steps": 4}
        noting = toys.at_step(2, lambda: seen.update(best=toys.weights(own.model)))
        own = trainer(callbacks=[noting], options={"compute_metrics": lambda _: {"score": next(scores)}}, **settings)
        own.train()
        return toys.weights(own.model) == seen["best"]

    assert ranks.agreed(body)


def test_buffers_of_different_shapes_are_left_to_their_ranks(ranks):
    class Caching(Regressor):
        def __init__(self):
            super().__init__(norm=True)
            self.register_buffer("cache", torch.zeros(1), persistent=False)

        def forward(self, x, labels, row):
            self.cache = torch.ones(1 + int(row[0]))
            return super().forward(x, labels)

    def body(rank):
        trainer(model := Caching()).train()
        return model.middle[0].running_mean.tolist()

    ranks.agreed(body, 3)


class Meter:
    def __init__(self):
        self.total = torch.zeros(())
        self.rounds = 0


class Tallying(toys.Trainer):
    """It adds up the squared labels in the ways that subclasses do, and reports them in `log`."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.lists = collections.defaultdict(list)
        self.meter = Meter()
        self.write_rows = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        values = inputs["labels"].square()
        accelerator = self.accelerator
        self.lists["local"].append(values.mean().item())
        self.lists["gathered"].append(accelerator.gather(values).mean().item())
        self.lists["trimmed"].append(accelerator.gather_for_metrics(values).mean().item())
        self.lists["of_means"].append(accelerator.gather(values.mean()).mean().item())
        self.lists["largest"].append(accelerator.gather(values).max().item())
        self.meter.total += accelerator.gather(values).sqrt().mean()
        self.meter.rounds += 1
        if self.write_rows:
            self.write_rows(accelerator.gather_for_metrics(inputs["row"]).tolist())
        return super().compute_loss(model, inputs, return_outputs)

    def log(self, logs, *args):
        logs.update({f"eval_{name}": sum(values) / len(values) for name, values in self.lists.items()})
        logs["eval_running"] = self.meter.total.item() / self.meter.rounds
        super().log(logs, *args)


@pytest.mark.parametrize("count", [1, 3, 4])
def test_a_subclasss_own_metrics_are_exact_or_else_stocks(ranks, count):
    cases = [("indexed", 2), ("indexed", 13), ("indexed", 20), ("indexed", 23), ("drop_last", 23)]
    cases += [("writes", 13), ("writes", 23), ("stream", 13), ("stream", 23)]

    def evaluate(kind, rows, stock):
        data = Stream(points(rows)) if kind == "stream" else points(rows)
        settings = {"per_device_eval_batch_size": 3, "dataloader_drop_last": kind == "drop_last"}
        tested = trainer(cls=Tallying, stock=stock, evaluation=data, **settings)
        written = []  # like a file, it is not among the trainer's attributes
        if kind in ("writes", "stream"):
            tested.write_rows = written.extend
        metrics = tested.evaluate()
        assert metrics.items() <= tested.state.log_history[-1].items()
        return metrics, written

    def body(rank):
        return [(*evaluate(*case, stock=False), evaluate(*case, stock=True)[0]) for case in cases]

    for results in ranks.run(body, count):
        for (kind, rows), (ours, seen, stock) in zip(cases, results, strict=True):
            data = collate(points(rows))
            assert seen == (list(range(rows)) if kind in ("writes", "stream") else [])
            assert ours["eval_loss"] == close_to(Regressor()(**data)["loss"].item())
            for name in ("local", "gathered", "trimmed", "of_means"):
                assert ours[f"eval_{name}"] == close_to(data["labels"].square().mean().item()), (kind, rows, name)
            if kind in ("indexed", "drop_last"):
                assert [ours["eval_running"], ours["eval_largest"]] == [stock["eval_running"], stock["eval_largest"]]
