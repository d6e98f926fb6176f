"""What one rank's callback asks for, all ranks do."""

from itertools import pairwise

import pytest
import transformers

import toys
from toys import KEEPING_BEST, On, trainer, weights

EVENTS = ["step_begin", "substep_end", "pre_optimizer_step", "step_end", "log", "evaluate", "save"]


def test_a_stop_from_any_event_on_any_rank(ranks):
    def body(rank):
        stopped = []
        for index, event in enumerate(EVENTS):

            def stop(state, control, index=index, event=event):
                if rank == index % 3 and state.global_step == (1 if index < 3 else 2):
                    control.should_training_stop = True

            settings = KEEPING_BEST | {
                "logging_strategy": "steps",
                "logging_steps": 2,
                "gradient_accumulation_steps": 2,
            }
            trained = trainer(callbacks=[On(**{event: stop})], train=toys.points(200), **settings)
            stopped.append((trained.train().global_step, weights(trained.model)))
        return stopped

    assert [step for step, _ in ranks.agreed(body, 3)] == [2] * len(EVENTS)


@pytest.mark.parametrize(
    ("event", "flag", "follows"),
    [
        ("step_begin", "should_log", "log"),
        ("step_end", "should_save", "save"),
        ("step_end", "should_epoch_stop", "epoch_end"),
        ("log", "should_evaluate", "evaluate"),
        ("evaluate", "should_save", "save"),
    ],
)
def test_a_request_on_one_rank_is_acted_on_by_all_at_that_step(ranks, event, flag, follows):
    def body(rank):
        steps = []

        def ask(state, control):
            if rank == 2 and state.global_step == (1 if event == "step_begin" else 2):
                setattr(control, flag, True)

        settings = {"log": {"logging_strategy": "steps", "logging_steps": 2}, "evaluate": toys.EVALUATING}.get(
            event, {}
        )
        spy = On(**{follows: lambda state, control: steps.append(state.global_step)})
        trained = trainer(callbacks=[spy, On(**{event: ask})], train=toys.points(200), max_steps=3, **settings)
        trained.train()
        return steps

    assert ranks.agreed(body, 3)[0] == 2


def test_logging_on_one_rank_needs_no_other(ranks):
    def body(rank):
        extra = On(step_end=lambda *_: rank == 0 and trained.log({"mine": 1}))
        trained = trainer(callbacks=[extra], logging_strategy="steps", logging_steps=1, **toys.EVALUATING)
        trained.train()
        return weights(trained.model)

    ranks.agreed(body)


def test_metrics_that_differ_by_rank_cannot_split_early_stopping_or_the_schedule(ranks):
    def body(rank):
        scores = iter([[1, 2, 1, 0, 0, 0], [6, 7, 8, 9, 10, 11]][rank])
        settings = KEEPING_BEST | {"metric_for_best_model": "score", "max_steps": 12, "output_dir": f"host-{rank}"}
        settings |= {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"mode": "max", "patience": 0}}
        at_best = []
        callbacks = [
            transformers.EarlyStoppingCallback(2),
            toys.at_step(4, lambda: at_best.extend(weights(trained.model))),
        ]
        trained = trainer(
            callbacks=callbacks, options={"compute_metrics": lambda _: {"score": next(scores)}}, **settings
        )
        trained.train()
        assert weights(trained.model) == at_best
        evaluations = [entry for entry in trained.state.log_history if "eval_score" in entry]
        return evaluations, trained.state.best_metric, trained.optimizer.param_groups[0]["lr"]

    evaluations, best, rate = ranks.agreed(body)
    assert ([entry["eval_score"] for entry in evaluations], best) == ([1, 2, 1, 0], 2)
    assert rate == pytest.approx(toys.LR / 100)


def test_a_plain_step_adds_no_collective_to_the_reducers(ranks):
    def body(rank):
        from hf_ddp_ext.monitor.job import current

        counts = []
        spy = On(step_end=lambda *_: counts.append(current().group.collectives_started()))
        trainer(toys.language_model(), callbacks=[spy], train=toys.sentences(80, 0, "tokens")).train()
        return [after - before for before, after in pairwise(counts)]

    assert ranks.agreed(body) == [2] * 5  # one bucket, and the reducer's map of used parameters


def test_a_subclass_with_its_own_evaluate_still_agrees_and_is_told_its_limits(ranks):
    def body(rank):
        class Own(toys.Trainer):
            def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="eval"):
                return {"eval_loss": abs(self.state.global_step - [2, 6][rank])}

        trained = trainer(cls=Own, **KEEPING_BEST)
        trained.train()
        return trained.state.best_global_step, weights(trained.model)

    assert ranks.agreed(body)[0] == 2
    assert ranks.output.count("cannot be guaranteed") == 1
