"""Training gives what one process gives on the same global batches."""

import random

import datasets
import pytest
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from torch import nn

import toys
from toys import SGD, Regressor, Stream, close_to, global_batches, points, reference, sentences, trainer, weights

pytestmark = pytest.mark.usefixtures("each_backend")

TASKS = {"class": toys.classifier, "tokens": toys.language_model, "target": toys.translator}


def logged_losses(trained):
    return [entry["loss"] for entry in trained.state.log_history if "loss" in entry]


@pytest.mark.sampled
@pytest.mark.parametrize("labels", TASKS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.long_cases("strict-[1-9]")
def test_random_shards_match_one_process(ranks, labels, seed):
    draw = random.Random(f"{labels}{seed}")
    count, size, accumulation = 2 + seed % 3, draw.randint(1, 4), draw.randint(1, 3)
    sizes = [draw.choice([0, 1, draw.randint(2, 20), draw.randint(2, 20)]) for _ in range(count - 1)] + [
        draw.randint(5, 20)
    ]
    draw.shuffle(sizes)
    shards = [sentences(rows, 100 * index, labels) for index, rows in enumerate(sizes)]
    batches = global_batches(shards, size * accumulation) * 2
    settings = SGD | {"lr_scheduler_type": "linear", "logging_strategy": "steps", "logging_steps": 1}
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    settings |= {"ddp_bucket_cap_mb": draw.choice([0, 25]), toys.CHECKPOINTING: draw.random() < 0.5}

    def run(rank, shards, **changes):
        if seed % 2:
            given = {"train": Stream(shards[rank]), "ddp_presharded_data": True, "max_steps": len(batches)}
        else:
            own = toys.with_loader(toys.loader(shards[rank], size))
            given = {"cls": own, "max_steps": -1, "num_train_epochs": 2}
        trained = trainer(TASKS[labels](), **settings | given | changes)
        trained.train()
        return weights(trained.model), logged_losses(trained)

    got = ranks.agreed(lambda rank: run(rank, shards), count)
    expected = reference(TASKS[labels](), batches, linear_decay=True)
    if labels == "tokens" and toys.COUNTS_FIRST_LABEL:
        # One process is then Trainer itself, whose count is one too many for each row.
        whole = toys.with_loader([toys.collate(rows) for rows in batches])
        changes = {"cls": whole, "gradient_accumulation_steps": 1, "max_steps": len(batches), "train": [0]}
        expected = ranks.agreed(lambda rank: run(0, shards, **changes), 1)
    assert got[0] == close_to(expected[0]) and got[1] == close_to(expected[1], 2e-4)


@pytest.mark.parametrize("labels", ["tokens", None])
def test_even_data_gives_stock_weights_to_the_last_bit(ranks, labels):
    def body(rank, stock):
        model, rows = (
            (toys.language_model(), sentences(37, 0, labels)) if labels else (Regressor(dropout=0.3), points(37))
        )
        settings = {"max_steps": -1, "num_train_epochs": 2, "gradient_accumulation_steps": 2} | toys.EVALUATING
        trained = trainer(model, stock=stock, train=rows, evaluation=rows[:8], **settings)
        trained.train()
        return weights(model), trained.state.global_step, trained.state.epoch, trained.state.num_train_epochs

    assert ranks.agreed(lambda rank: body(rank, False)) == ranks.agreed(lambda rank: body(rank, True))
    assert "stock Trainer would" not in ranks.output


def test_a_loss_that_ignores_its_count_does_not_scale_and_says_so_once(ranks):
    def body(rank, size, accumulation):
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        model = toys.classifier()
        forward = model.forward
        # Takes the count and drops it, as BERT's own does from transformers 5 on.
        model.forward = lambda input_ids, attention_mask, labels, **ignored: forward(
            input_ids, attention_mask, labels=labels
        )
        trained = trainer(model, train=sentences(36), **settings | SGD)
        assert trained.model_accepts_loss_kwargs
        return trained.train().training_loss, weights(trained.model)

    alone = ranks.agreed(lambda rank: body(rank, 12, 1), 1)
    assert "num_items_in_batch" not in ranks.output
    together = ranks.agreed(lambda rank: body(rank, 2, 2), 3)
    assert ranks.output.count("does not use it") == 1
    assert together == (close_to(alone[0]), close_to(alone[1]))


def test_a_language_models_fused_loss_in_float32_is_not_said_to_ignore_its_count(ranks):
    def body(rank):
        model = toys.language_model()
        model.register_forward_hook(lambda module, inputs, output: output.__setitem__("loss", output.loss.float()))
        trainer(model, train=sentences(12, 0, "tokens"), per_device_train_batch_size=2, **SGD).train()

    ranks.run(body)
    assert "does not use it" not in ranks.output


@pytest.mark.parametrize("kind", ["indexed", "by node", "dispatched", "strided", "workers"])
def test_every_example_is_used_once_in_each_epoch(ranks, kind):
    def body(rank):
        seen, rows = [], points(23)
        own = [rows[:14], [], rows[14:]][rank]
        stream = datasets.Dataset.from_list(
            [{name: torch.as_tensor(v).tolist() for name, v in row.items()} for row in rows]
        )
        given = {
            "indexed": {"train": own, "ddp_presharded_data": True, "max_steps": -1, "num_train_epochs": 2},
            "by node": {"train": split_dataset_by_node(stream.to_iterable_dataset(3).with_format("torch"), rank, 3)},
            "dispatched": {"train": Stream(rows if rank == 0 else [])},
            "strided": {"train": Stream(rows), "accelerator_config": {"dispatch_batches": False}},
            "workers": {"train": Stream(own), "ddp_presharded_data": True, "dataloader_num_workers": 2, "max_steps": 8},
        }[kind]
        model = Regressor(spy=toys.learning_from(seen))
        trainer(model, **{"max_steps": 4} | given).train()
        return seen, weights(model)

    results = ranks.run(body, 3)
    assert sorted(row for seen, _ in results for row in seen) == sorted(list(range(23)) * 2)
    assert results[0][1] == results[1][1] == results[2][1]


@pytest.mark.parametrize("stated", [2, 9])
def test_a_wrong_length_drops_nothing(ranks, stated):
    shards = [points(18), points(5, 100)]

    def body(rank):
        class Miscounted(list):
            def __len__(self):
                return stated

        own = toys.with_loader(Miscounted(toys.loader(shards[rank])))
        trained = trainer(cls=own, max_steps=-1, num_train_epochs=2, save_strategy="steps", save_steps=100, **SGD)
        trained.train()
        return weights(trained.model), trained.state.global_step, trained.state.epoch

    assert ranks.agreed(body) == (close_to(reference(Regressor(), global_batches(shards, 4) * 2)[0]), 10, 2.0)
    assert "len() is not" in ranks.output and (ranks.folder / "out" / "checkpoint-10").is_dir()


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["split", "stream", "shuffled", "generator"])
@pytest.mark.parametrize("step", [2, 3, 4])
def test_resuming_gives_the_weights_of_an_unbroken_run(ranks, kind, step):
    def body(rank):
        def run(resume):
            rows = [points(21), points(7, 100)][rank]
            generator = torch.Generator().manual_seed(1) if kind == "generator" else None
            given = {"cls": toys.with_loader(toys.loader(rows, shuffle=True, generator=generator))}
            given = {
                "split": {"train": points(45)},
                "stream": {"train": Stream(rows), "ddp_presharded_data": True},
            }.get(kind, given)
            settings = {"max_steps": 8, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
            trained = trainer(Regressor(dropout=0.3), output_dir=f"out-{bool(resume)}", **settings | given)
            trained.train(resume_from_checkpoint=resume)
            return weights(trained.model), trained.state.epoch

        return run(None), run(f"out-False/checkpoint-{step}")

    unbroken, resumed = ranks.agreed(body)
    assert resumed == unbroken


def test_buffers_optimizer_state_and_token_counts_agree_when_rank_0_runs_out(ranks):
    def body(rank):
        model = Regressor(norm=True)
        model.main_input_name = "x"
        settings = {"max_steps": 5, "bf16": True, "include_num_input_tokens_seen": "all", "ddp_presharded_data": True}
        trained = trainer(model, train=Stream([points(4), points(20, 100), []][rank]), **settings)
        trained.train()
        moments = [state["exp_avg"].tolist() for state in trained.optimizer.state.values()]
        return [buffer.tolist() for buffer in model.buffers()], moments, trained.state.num_input_tokens_seen

    buffers, _, tokens = ranks.agreed(body, 3)
    assert buffers[-1] == 5 and tokens == 24 * 3


class Moody(Regressor):
    """Uses a layer for some rows only, one never, and one twice through a reentrant checkpoint from step 2 on."""

    def __init__(self):
        super().__init__()
        self.never, self.table = nn.Linear(3, 3), nn.Embedding(200, 3, sparse=True)
        self.rare, self.twice = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, labels, row):
        x = x + self.table(row)
        if (row % 9 == 0).any():
            x = x + (row % 9 == 0)[:, None] * self.rare(x)
        x = self.twice(x)
        if (row % 100 >= 8).any():
            x = x + (row % 100 >= 8)[:, None] * torch.utils.checkpoint.checkpoint(self.twice, x, use_reentrant=True)
        return super().forward(x, labels)


def test_unused_sparse_and_late_gradients(ranks):
    shards = [points(16), points(16, 100)]

    def body(rank):
        model, missing = Moody(), []
        look = toys.On(
            pre_optimizer_step=lambda *_: missing.append((model.never.weight.grad, model.table.weight.grad.is_sparse))
        )
        own = toys.with_loader(toys.loader(shards[rank]))
        trained = trainer(model, own, [look], max_steps=4, ddp_bucket_cap_mb=0, **SGD)
        trained.accelerator.clip_grad_norm_ = lambda *_: None  # torch cannot take the norm of a sparse tensor
        trained.train()
        return weights(model), missing

    assert ranks.agreed(body) == (close_to(reference(Moody(), global_batches(shards, 4))[0]), [(None, True)] * 4)


@pytest.mark.parametrize("kind", ["collective in the loss", "own backward", "own accelerator backward"])
def test_subclasses_with_uneven_shards(ranks, kind):
    shards = [points(3), points(18, 100), []]

    def body(rank):
        class Talking(toys.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                outputs = model(**inputs)
                dist.all_reduce(outputs["loss"].detach().clone())
                return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

        class Stepping(toys.Trainer):
            def training_step(self, model, inputs, num_items_in_batch=None):
                loss = model(**inputs)["loss"] / self.current_gradient_accumulation_steps
                loss.backward() if kind == "own backward" else self.accelerator.backward(loss)
                return loss.detach()

        own = toys.with_loader(toys.loader(shards[rank]), Talking if kind.startswith("collective") else Stepping)
        trained = trainer(cls=own, max_steps=3, gradient_accumulation_steps=2, **SGD)
        return trained.train().training_loss, weights(trained.model), trained.evaluate()["eval_loss"]

    model = Regressor()
    expected, losses = reference(model, global_batches(shards, 8))
    final = model(**toys.collate(shards[0] + shards[1]))["loss"].item()
    assert ranks.agreed(body, 3) == (close_to(sum(losses) / 3), close_to(expected), close_to(final))
    assert ranks.output.count("cannot be guaranteed") == 1


def test_ranks_seeded_apart_still_cut_one_order(ranks):
    def body(rank):
        seen = []
        trainer(Regressor(spy=lambda hidden, row: seen.extend(row.tolist())), seed=rank, max_steps=5).train()
        return seen

    first, second = ranks.run(body)
    assert sorted(first + second) == list(range(40))


def test_a_layer_unfrozen_during_training_stays_equal(ranks):
    def body(rank):
        model = Regressor()
        freeze = toys.On(train_begin=lambda *_: model.first.requires_grad_(False))
        trainer(model, callbacks=[freeze, toys.at_step(2, lambda: model.first.requires_grad_(True))]).train()
        return weights(model.first)

    assert ranks.agreed(body) != weights(Regressor().first)


def test_a_subclasss_second_backward_pass_is_averaged_too(ranks):
    def body(rank, stock):
        class Adversarial(toys.Trainer):
            def training_step(self, model, inputs, num_items_in_batch=None):
                loss = super().training_step(model, inputs, num_items_in_batch)
                self.accelerator.backward(model(inputs["x"] + 0.1, inputs["labels"])["loss"])
                return loss

        trained = trainer(cls=Adversarial, stock=stock, ddp_bucket_cap_mb=0, **SGD)
        trained.train()
        return weights(trained.model)

    assert ranks.agreed(lambda rank: body(rank, False)) == close_to(ranks.agreed(lambda rank: body(rank, True)))


def test_a_distributed_samplers_padding_is_not_trained_on(ranks):
    def body(rank):
        seen, rows = [], points(7)
        own = toys.loader(rows, 2, sampler=torch.utils.data.DistributedSampler(rows, 3, rank))
        model = Regressor(spy=toys.learning_from(seen))
        trainer(model, toys.with_loader(own), max_steps=-1, num_train_epochs=1).train()
        return seen

    assert sorted(row for seen in ranks.run(body, 3) for row in seen) == list(range(7))


def test_ending_the_last_epoch_early_ends_training(ranks):
    def body(rank):
        cut = toys.On(step_end=lambda state, control: setattr(control, "should_epoch_stop", state.global_step == 5))
        own = toys.with_loader(list(toys.loader(points(16))))
        return trainer(cls=own, callbacks=[cut], max_steps=-1, num_train_epochs=2).train().global_step

    assert ranks.agreed(body) == 5


def test_a_batch_with_no_labels_adds_nothing(ranks):
    shards = [sentences(8, 0, "target"), [row | {"labels": [-100]} for row in sentences(8, 50)]]

    def body(rank):
        trained = trainer(toys.translator(), toys.with_loader(toys.loader(shards[rank])), max_steps=2, **SGD)
        return trained.train().training_loss, weights(trained.model)

    expected, losses = reference(toys.translator(), global_batches(shards, 4))
    assert ranks.agreed(body) == (close_to(sum(losses) / 2), close_to(expected))
