"""A resumed run equals an unbroken one. `interruptions.py` is the long version."""

import errno
import functools
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import transformers

import differential
import interruptions
import toys
from hf_ddp_ext.trainer.checkpoint import checkpoints
from hf_ddp_ext.trainer.checkpoint.writer import CheckpointWriter
from toys import KEEPING_BEST, Regressor, Stream, points, trainer, weights

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
SAVING = {"save_strategy": "steps", "save_steps": 2}


# The higher seeds have persistent workers with a random evaluation, or a stream that only rank 0 reads.
@pytest.mark.sampled
@pytest.mark.parametrize("seed", [*range(8), 17, 23, 118, 135])
def test_a_random_interruption(tmp_path, seed):
    interruptions.check(seed, tmp_path)


def test_a_stop_holds_until_its_limits_change(ranks):
    def body(rank):
        def run(resume, patience=2, max_steps=20, extra=()):
            stopper = transformers.EarlyStoppingCallback(patience)
            options = {"compute_metrics": lambda _: {"score": 1}}
            settings = KEEPING_BEST | {"metric_for_best_model": "score", "max_steps": max_steps}
            trained = trainer(callbacks=[stopper, *extra], options=options, **settings)
            return trained.train(resume).global_step, stopper.early_stopping_patience_counter

        # A callback that keeps no state, such as a time limit, stops only the job that it runs in.
        time_limit = toys.On(
            step_end=lambda state, control: setattr(control, "should_training_stop", state.global_step == 4)
        )
        return [run(None, extra=[time_limit]), run(True), run(True), run(True, 4), run(True, 4, 22)]

    assert ranks.agreed(body) == [(4, 1), (6, 2), (6, 2), (10, 4), (12, 5)]


def test_a_run_that_is_resumed_at_an_epochs_last_step_has_the_events_and_the_patience_of_an_unbroken_one(ranks):
    def body(rank, resume):
        events = []

        def listing(event):
            return lambda state, _: events.append((event, state.global_step))

        spy = toys.On(epoch_begin=listing("begin"), epoch_end=listing("end"))
        settings = KEEPING_BEST | {"max_steps": 20, "metric_for_best_model": "loss", "eval_on_start": True}
        stopper = transformers.EarlyStoppingCallback(4, early_stopping_threshold=10)
        trainer(callbacks=[stopper, spy], train=points(16), **settings).train(resume)
        return events

    unbroken = ranks.agreed(lambda rank: body(rank, None))
    assert unbroken[:2] == [("begin", 0), ("end", 2)]
    assert ranks.agreed(lambda rank: body(rank, "out/checkpoint-2")) == unbroken[1:]


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["indexed", "grouped", "stream"])
@pytest.mark.parametrize(("count", "size"), [(3, 3), (1, 5), (4, 2)])
def test_another_layout_uses_each_remaining_row_once(ranks, kind, count, size):
    def body(rank, size, resume, steps):
        seen, rows = [], [row | {"input_ids": [1] * (1 + row["row"] % 5)} for row in points(61)]
        settings = {"max_steps": steps} if kind == "stream" else {"max_steps": -1, "num_train_epochs": 1}
        if kind == "grouped":
            settings |= (
                {"group_by_length": True} if differential.IS_OLD else {"train_sampling_strategy": "group_by_length"}
            )
        collate = lambda items: toys.collate([{name: row[name] for name in ("x", "labels", "row")} for row in items])  # noqa: E731
        trainer(
            Regressor(spy=toys.learning_from(seen)),
            train=Stream(rows) if kind == "stream" else rows,
            options={"data_collator": collate},
            per_device_train_batch_size=size,
            **SAVING | settings,
        ).train(resume)
        return seen

    before = [row for seen in ranks.run(lambda rank: body(rank, 4, None, 3)) for row in seen[:8]]
    steps = 2 + -(-45 // (count * size))
    after = [row for seen in ranks.run(lambda rank: body(rank, size, "out/checkpoint-2", steps), count) for row in seen]
    # With the same global batch the epoch goes on as it was dealt, with accelerate's padding at its end.
    is_padded = kind == "indexed" and count * size == 8
    assert sorted(set(before + after) if is_padded else before + after) == list(range(61))


def test_a_stream_that_a_persistent_worker_shuffles_keeps_its_order_in_another_layout(ranks):
    def body(rank, size, resume, steps):
        seen, settings = [], {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "max_steps": steps}
        model, stream = Regressor(spy=toys.learning_from(seen)), interruptions.Shuffling(points(16))
        trainer(model, train=stream, per_device_train_batch_size=size, **SAVING | settings).train(resume)
        return seen

    unbroken = ranks.run(lambda rank: body(rank, 4, None, 12), 1)[0]
    resumed = ranks.run(lambda rank: body(rank, 2, "out/checkpoint-6", 18), 1)[0]
    assert len(resumed) == 24
    assert resumed == unbroken[24:]


def test_presharded_data_refuses_another_layout(ranks):
    def body(rank, resume, **changes):
        settings = SAVING | {"ddp_presharded_data": True, "max_steps": 4} | changes
        return trainer(train=points(40, 100 * rank), **settings).train(resume).global_step

    def refused(rank):
        with pytest.raises(ValueError, match=r"with 2 rank.*this run has 3 rank.*ignore_data_skip"):
            body(rank, "out/checkpoint-2")
        return body(rank, "out/checkpoint-2", ignore_data_skip=True)

    ranks.run(lambda rank: body(rank, None))
    assert ranks.agreed(refused, 3) == 4


def test_jit_checkpoints_save_once_and_return(ranks):
    if not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"):
        pytest.skip("this transformers has no such option")

    def body(rank, stops, resume):
        preempt = toys.at_step(
            3, lambda: stops and rank == 1 and (os.kill(os.getpid(), signal.SIGTERM), time.sleep(3.5))
        )
        trained = trainer(Regressor(dropout=0.3), callbacks=[preempt], enable_jit_checkpoint=True)
        return trained.train(resume).global_step, weights(trained.model)

    assert ranks.agreed(lambda rank: body(rank, True, None), 3)[0] == 3
    assert ranks.agreed(lambda rank: body(rank, False, True), 3) == ranks.agreed(
        lambda rank: body(rank, False, None), 3
    )


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, 1, 2])
def test_hosts_that_all_save_to_one_disk_lose_no_checkpoint(ranks, late):
    def body(rank):
        commit = CheckpointWriter.commit

        @functools.wraps(commit)
        def slow_commit(*args):
            time.sleep(0.2 * (rank == late))
            commit(*args)

        CheckpointWriter.commit = slow_commit
        for _ in range(2):  # the second run replaces the checkpoints of the first
            trainer(save_on_each_node=True, **SAVING).train()

    ranks.run(body, 3, env={"LOCAL_RANK": "0"})
    saved = {path.name: {each.name for each in path.iterdir()} for path in (ranks.folder / "out").iterdir()}
    assert sorted(saved) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    assert all({"trainer_state.json", "optimizer.pt", "rng_state_2.pth"} <= names for names in saved.values())


def test_a_checkpoint_that_replaces_another_keeps_none_of_its_files(ranks):
    ranks.run(lambda rank: [trainer(save_only_model=only, **SAVING).train().global_step for only in (False, True)])
    assert not list(ranks.folder.glob("out/*/optimizer.pt"))


def test_a_checkpoint_that_was_whole_but_not_yet_renamed_is_used(ranks):
    ranks.run(lambda rank: trainer(**SAVING).train().global_step)
    (ranks.folder / "out/checkpoint-6").rename(ranks.folder / "out/.partial-checkpoint")

    def body(rank):
        steps = []
        trainer(callbacks=[toys.On(step_end=lambda state, _: steps.append(state.global_step))], max_steps=7).train(True)
        return steps

    assert ranks.agreed(body) == [7]


def test_a_full_disk_is_named_and_earlier_checkpoints_stay(ranks):
    def body(rank):
        class Full(toys.Trainer):
            def _save_scaler(self, output_dir):
                if rank == 0 and self.state.global_step == 4:
                    Path("/dev/full").write_bytes(b"0" * 9000)

        with pytest.raises(OSError, match="checkpoint-4") as caught:
            trainer(cls=Full, save_total_limit=1, **SAVING).train()
        return caught.value.errno

    assert ranks.agreed(body) == errno.ENOSPC
    assert checkpoints.step_of(ranks.folder / "out/checkpoint-2") == 2
    assert "Make room" in (ranks.folder / "out/hf_ddp_ext_report.json").read_text()
