"""One rank runs out of memory."""

import pytest
import torch

import toys
from toys import SGD, Regressor, close_to, trainer, weights

pytestmark = pytest.mark.usefixtures("each_backend")


def out_of_memory():
    toys.fail(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB"))


@pytest.mark.sampled
@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("labels", ["class", "tokens"])
def test_a_split_batch_gives_the_same_weights_and_is_remembered(ranks, place, labels):
    def body(rank, limited):
        model, faults, calls = {"class": toys.classifier, "tokens": toys.language_model}[labels](), [], []

        def check(module, inputs, output):
            calls.append(1)
            # From the second batch of step 2 on, when there is already a gradient to drop.
            if limited and rank == 1 and len(calls) >= 4 and len(output) > 2:
                faults.append(len(output))
                out_of_memory() if place == "forward" else output.register_hook(lambda _: out_of_memory())

        model.get_input_embeddings().register_forward_hook(check)
        settings = {"per_device_train_batch_size": 7, "gradient_accumulation_steps": 2, "ddp_bucket_cap_mb": 0}
        settings |= SGD | {"lr_scheduler_type": "linear", "auto_find_batch_size": limited}
        result = trainer(model, train=toys.sentences(90, 0, labels), **settings).train()
        assert faults == ([7, 4] if limited and rank == 1 else [])
        return weights(model), result.training_loss, result.global_step

    expected = ranks.agreed(lambda rank: body(rank, False), 3)
    assert ranks.agreed(lambda rank: body(rank, True), 3) == (close_to(expected[0]), close_to(expected[1]), 6)
    assert "pieces of 2 rows" in ranks.output and "changes the loss" not in ranks.output


def test_evaluation_is_split_too(ranks):
    def body(rank):
        model = Regressor(spy=lambda hidden, row: rank == 0 and len(row) > 1 and out_of_memory())
        return trainer(model, auto_find_batch_size=True).predict(toys.points(13)).predictions.tolist()

    assert ranks.agreed(body) == close_to(Regressor()(**toys.collate(toys.points(13)))["logits"].tolist())
    assert toys.fired_at(ranks.folder)


def test_splitting_batch_norm_is_warned_about(ranks):
    def body(rank):
        model = Regressor(norm=True, spy=lambda hidden, row: rank == 1 and len(row) > 2 and out_of_memory())
        trainer(model, auto_find_batch_size=True).train()
        return weights(model), [buffer.tolist() for buffer in model.buffers()]

    ranks.agreed(body)
    assert ranks.output.count("BatchNorm") == 1 and "starts again" not in ranks.output


@pytest.mark.parametrize(
    ("auto", "reason"), [(True, "Not even one example fits"), (False, "auto_find_batch_size=True")]
)
def test_when_it_cannot_be_mended_all_ranks_get_one_message(ranks, auto, reason):
    def body(rank):
        model = Regressor(spy=lambda *_: rank == 2 and trained.state.global_step == 2 and out_of_memory())
        trained = trainer(model, auto_find_batch_size=auto)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            trained.train()
        return str(caught.value)

    for message in ranks.run(body, 3):
        assert all(part in message for part in ("Rank 2", "step 3", "x [4, 3]", reason, "per_device_train_batch_size"))


def test_a_search_catches_an_evaluation_that_cannot_fit(ranks):
    def body(rank):
        def model_init(trial):
            return Regressor(
                spy=lambda hidden, row: trial.number == 0 and rank and not hidden.requires_grad and out_of_memory()
            )

        searched = toys.searcher(model_init, auto_find_batch_size=True)
        searched.hyperparameter_search(toys.rate_space, n_trials=2, catch=torch.OutOfMemoryError)
        return toys.states(searched)

    assert ranks.agreed(body) == ["FAIL", "COMPLETE"]


class Ranker(Regressor):
    """Its batch has all the better rows, and then all the worse ones, as a preference trainer's has."""

    def forward(self, x, labels=None, row=None):
        if self.spy:
            self.spy(x, row)
        better, worse = self.last(self.middle(self.first(x))).chunk(2)
        return {"loss": torch.nn.functional.softplus(worse - better).mean()}


def pairs(rows):
    better = torch.stack([row.pop("x") for row in map(dict, rows)]).abs()
    return {"x": torch.cat([better, -better])}


@pytest.mark.parametrize("kind", [list, toys.Stream])
def test_pairs_are_collated_again_and_not_cut(ranks, kind):
    def body(rank, limited):
        model = Ranker(spy=lambda x, _: limited and rank == 1 and len(x) > 2 and out_of_memory())
        trainer(
            model, options={"data_collator": pairs}, train=kind(toys.points(40)), auto_find_batch_size=limited, **SGD
        ).train()
        return weights(model)

    assert ranks.agreed(lambda rank: body(rank, True)) == close_to(ranks.agreed(lambda rank: body(rank, False)))
    assert toys.fired_at(ranks.folder)


@pytest.mark.parametrize("place", ["the optimizer", "a loss that gathers"])
def test_where_no_batch_can_be_split_all_ranks_start_again_with_a_smaller_one(ranks, each_backend, place):
    def body(rank):
        sizes = []

        def check(here):
            if here == place and rank == 1 and sizes[-1] > 3:
                out_of_memory()

        class Gathering(toys.Trainer):
            def compute_loss(self, model, inputs, **options):
                sizes.append(len(inputs["x"]))
                check("a loss that gathers")
                self.accelerator.gather(inputs["x"])
                return super().compute_loss(model, inputs, **options)

        if each_backend == "strict" and place != "the optimizer":  # its collectives bypass torch's dispatcher
            check = lambda here, check=check: len(sizes) > 1 and check(here)  # noqa: E731
        step = toys.On(optimizer_step=lambda *_: check("the optimizer"))
        trained = trainer(cls=Gathering, callbacks=[step], auto_find_batch_size=True, train=toys.points(90))
        return trained.train().global_step, sizes[-1], weights(trained.model)

    steps, size, _ = ranks.agreed(body, 3)
    assert steps == 6 and size in (2, 3) and "starts again with a smaller batch size" in ranks.output


def test_a_rank_that_resumes_with_nothing_left_splits_its_stand_in(ranks):
    shards = [toys.points(7), toys.points(18, 100)]

    def body(rank):
        def small_device(hidden, row):
            if rank == 0 and len(row) > 2:
                refused.append(len(row))
                raise torch.OutOfMemoryError("CUDA out of memory.")

        settings = toys.SGD | {"max_steps": 5, "save_strategy": "steps", "save_steps": 3, "auto_find_batch_size": True}
        for checkpoint in (None, "out/checkpoint-3"):
            refused, model = [], toys.Regressor(spy=small_device)
            toys.trainer(model, toys.with_loader(toys.loader(shards[rank])), **settings).train(checkpoint)
            assert bool(refused) == (rank == 0)
        return toys.weights(model)

    assert ranks.agreed(body) == toys.close_to(toys.reference(toys.Regressor(), toys.global_batches(shards, 4))[0])
