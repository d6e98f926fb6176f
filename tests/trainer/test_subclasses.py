"""Losses, steps and saving that a user has written, and that stock Trainer gets right."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import toys
from hf_ddp_ext.trainer.strategies.buffers import Buffers
from toys import KEEPING_BEST, SGD, On, Regressor, Trainer, close_to, collate, points, sentences, trainer, weights


def trained(model, cls, **changes):
    trainer(model, cls, **SGD | {"max_steps": 2} | changes).train()
    return weights(model)


class Caching(Trainer):
    """Gradient caching, as in Sentence Transformers' cached losses: a hook runs the model's backward pass."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with torch.no_grad():
            outputs = model(**inputs)["logits"]
        (loss := F.mse_loss(outputs.requires_grad_(), inputs["labels"])).backward()

        def through_the_model(scale):
            for half in (slice(0, 1), slice(1, None)):
                with torch.enable_grad():
                    logits = model(inputs["x"][half], inputs["labels"][half])["logits"]
                    (logits.dot(outputs.grad[half]) * scale).backward()

        (loss := loss.detach().requires_grad_()).register_hook(through_the_model)
        return loss


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_cached_loss_trains_as_the_plain_one(ranks, each_backend, accumulation):
    settings = {"train": points(12 * accumulation), "gradient_accumulation_steps": accumulation}
    expected, _ = toys.reference(Regressor(), [settings["train"]] * 2)
    assert ranks.agreed(lambda rank: trained(Regressor(), Caching, **settings), 3) == close_to(expected)


def test_a_loss_that_must_divide_by_the_accumulation_steps_may_do_so(ranks):
    class Dividing(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            assert num_items_in_batch is not None
            return model(**inputs).loss / self.args.gradient_accumulation_steps

    def body(rank, stock):
        return trained(toys.classifier(), Dividing, stock=stock, train=sentences(16), gradient_accumulation_steps=4)

    expected, _ = toys.reference(toys.classifier(), [sentences(16)] * 2)
    assert ranks.agreed(lambda rank: body(rank, True), 1) == close_to(expected)
    assert ranks.agreed(lambda rank: body(rank, False), 1) == close_to(expected)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("recounts", [True, False])
def test_a_subclass_may_pass_on_another_count(ranks, accumulation, recounts):
    class Masking(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            inputs["labels"] = inputs["labels"].masked_fill(torch.arange(inputs["labels"].shape[1]) >= 2, -100)
            return super().training_step(model, inputs, len(inputs["labels"]) * accumulation if recounts else None)

    def body(rank):
        rows = [{"input_ids": [2 + n, 3 + n, 4, 5], "labels": [2 + n, 3 + n, 4, 5]} for n in range(8)]
        settings = {"train": rows, "gradient_accumulation_steps": accumulation}
        stock, ours = (trained(toys.language_model(), Masking, stock=each, **settings) for each in (True, False))
        assert ours == close_to(stock)

    ranks.run(body, 1)


def test_a_semi_supervised_loss_learns_from_batches_without_labels(ranks):
    def loss_of(model, inputs):
        logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
        return (F.cross_entropy(logits, inputs["labels"], reduction="none") + logits.square().sum(1)).mean()

    class Semi(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss_of(model, inputs)

    rows = [row if n in (0, 1, 9) else row | {"labels": -100} for n, row in enumerate(sentences(24))]
    model = toys.classifier()
    for _ in range(2):
        loss_of(model, collate(rows)).backward()
        torch.optim.SGD(model.parameters(), toys.LR).step()
        model.zero_grad()

    def body(rank):
        own = toys.with_loader(toys.loader(rows[8 * rank : 8 * rank + 8]), Semi)
        return trained(toys.classifier(), own, gradient_accumulation_steps=2)

    assert ranks.agreed(body, 3) == close_to(weights(model))


def test_a_compiled_loss_over_tokens(ranks):
    def body(rank):
        loss_of = torch.compile(lambda z, y: F.cross_entropy(z.transpose(1, 2), y), fullgraph=True, backend="eager")

        class Compiled(Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return loss_of(model(inputs["input_ids"]).logits, inputs["labels"])

        rows = sentences(8, labels="tokens")
        stock, ours = (trained(toys.language_model(), Compiled, stock=each, train=rows) for each in (True, False))
        assert ours == close_to(stock)

    ranks.run(body, 1)


@pytest.mark.parametrize("event", ["step_begin", "pre_optimizer_step"])
def test_a_callback_may_run_a_training_step(ranks, event):
    def body(rank):
        def run(stock):
            replay = On(**{event: lambda *_: own.training_step(own.model_wrapped, collate(points(4, 900 + rank)))})
            (own := trainer(callbacks=[replay], stock=stock, max_steps=2, **SGD)).train()
            return weights(own.model)

        assert run(False) == close_to(run(True))
        return run(False)

    ranks.agreed(body)


def test_a_training_loop_of_the_users_is_left_alone(ranks):
    class OwnLoop(Trainer):
        def _inner_training_loop(self, *args, **kwargs):
            loader = self.get_train_dataloader()
            self.create_optimizer()
            model, self.current_gradient_accumulation_steps = self.accelerator.prepare(self.model), 1
            for batch in loader:
                self.training_step(model, batch)
                self.optimizer.step()
                model.zero_grad()
            return transformers.trainer_utils.TrainOutput(1, 0.0, {})

    def body(rank):
        stock, ours = (trained(Regressor(), OwnLoop, stock=each) for each in (True, False))
        assert ours == close_to(stock) != weights(Regressor())

    ranks.run(body)


def test_changing_the_accumulation_steps_during_training_is_refused(ranks):
    def body(rank):
        own = trainer(callbacks=[toys.at_step(2, lambda: setattr(own.args, "gradient_accumulation_steps", 2))])
        with pytest.raises(ValueError, match="gradient_accumulation_steps was changed from 1 to 2"):
            own.train()

    ranks.run(body, 1)


def test_a_subclass_counts_the_operations_of_real_batches_only(ranks):
    class Counting(Trainer):
        def floating_point_ops(self, inputs):
            return len(inputs["x"])

    def body(rank):
        (own := trainer(cls=Counting, max_steps=3, gradient_accumulation_steps=4)).train()
        return own.state.total_flos

    assert ranks.agreed(body, 1) == 40


@pytest.mark.parametrize("count", [1, 3])
def test_drop_last_spares_a_loss_that_needs_full_batches(ranks, count):
    class Fixed(Regressor):
        def forward(self, x, labels):
            return super().forward(x.view(4, 3), labels)

    def body(rank):
        return trainer(Fixed(), evaluation=points(17), dataloader_drop_last=True).evaluate()["eval_loss"]

    assert ranks.agreed(body, count) == close_to(Regressor()(**collate(points(16)))["loss"].item())


def test_a_subclass_that_saves_is_given_the_checkpoints_name(ranks):
    class Saving(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            if self.args.should_save:
                os.makedirs(f"{output_dir}-ema")
                Path(f"{output_dir}-ema", "step").write_text(output_dir.rpartition("-")[2])

    def body(rank):
        trainer(cls=Saving, max_steps=2, save_strategy="steps", save_steps=1).train()
        torch.distributed.barrier()
        assert trainer(max_steps=3).train("out/checkpoint-2").global_step == 3
        return sorted(os.listdir("out")), Path("out/checkpoint-1-ema/step").read_text()

    assert ranks.agreed(body) == (["checkpoint-1", "checkpoint-1-ema", "checkpoint-2", "checkpoint-2-ema"], "1")


def test_buffers_stay_on_their_ranks_if_the_wrapper_was_told_so(ranks):
    class Counting(Regressor):
        def forward(self, x, labels, row):
            self.calls += 1 + torch.distributed.get_rank()
            self.cache = torch.ones(int(self.calls))
            return super().forward(x, labels)

    class Unshared(Trainer):
        def _wrap_model(self, model, training=True, dataloader=None):
            model = super()._wrap_model(model, training, dataloader)
            self.accelerator.ddp_handler.broadcast_buffers = False
            return model

    def body(rank):
        model = Counting()
        for name in ("calls", "cache"):
            model.register_buffer(name, torch.zeros(()), persistent=False)
        trainer(model, Unshared, max_steps=2, evaluation=points(8), **KEEPING_BEST).train()
        return len(model.cache)

    assert ranks.run(body) == [3, 6]


def test_quantized_weights_in_buffers_are_not_copied_at_each_step():
    model = Regressor(norm=True)
    model.register_buffer("packed", torch.zeros(1 << 17, dtype=torch.int32))
    restore = Buffers(model).snapshot()
    model(**collate(points(4)))
    model.packed += 1
    restore()
    assert (model.middle[0].num_batches_tracked, model.packed[0]) == (0, 1)
