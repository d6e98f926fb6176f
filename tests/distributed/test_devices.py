"""What only a GPU would show, on the stand-in for NCCL or with a fake device."""

import os
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import toys
from hf_ddp_ext import optimize
from hf_ddp_ext.distributed import group
from hf_ddp_ext.trainer.training import call


@pytest.fixture
def strict(ranks):
    ranks.use("strict")
    return ranks


def users_own_group():
    """As under torchrun, which leaves NCCL's watchdog in charge."""
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    dist.init_process_group("nccl")


@pytest.mark.parametrize("index", ["process_index", "local_process_index"])
def test_a_model_on_another_groups_device_is_refused(ranks, index):
    def objective(trial):
        class Placed(torch.nn.Parameter):
            device = property(lambda self: torch.device("cpu", getattr(trainer.args, index)))

        trainer = toys.trainer()
        trainer.model.placed = Placed(torch.zeros(1), requires_grad=False)
        trainer.add_callback(toys.On(step_begin=lambda *_: time.sleep(0.1)))
        return trainer.train().training_loss

    def body(rank):
        os.environ["ACCELERATE_TORCH_DEVICE"] = f"cpu:{rank}"
        return len(optimize(objective, 2, ranks_per_trial=1).trials)

    outcome = ranks.launch(body)
    assert outcome.codes == [index == "process_index"] * 2, outcome.output
    assert ("The model is on cpu:0, but this rank's device is cpu:1" in outcome.output) == (index == "process_index")


def test_ddp_timeout_reaches_a_group_that_exists_and_the_next_one(ranks):
    def seconds(trial=None):
        return dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds()

    def body(rank):
        dist.init_process_group("gloo", timeout=timedelta(seconds=3))
        toys.arguments()
        untouched = seconds()
        toys.arguments(ddp_timeout=7200)
        time.sleep(4 * rank)
        dist.barrier()
        return untouched, optimize(seconds, 1, ranks_per_trial=1).best_value

    assert ranks.agreed(body) == (3, 7200)


@pytest.mark.slow
def test_a_broken_link_that_all_ranks_see_ends_the_job(strict):
    def body(rank):
        def lose_link():
            toys.fire()
            dist.group.WORLD.error = "COMM_ERROR"
            dist.group.WORLD._start("lost", [], [], lambda gloo: gloo.recv([torch.zeros(1)], 1 - rank, 7)).wait()

        toys.trainer(callbacks=[toys.at_step(2, lose_link)]).train()

    outcome = strict.launch(body, deadline=40)
    assert toys.fired_at(strict.folder) and outcome.codes == [1, 1] and "NCCL has lost a connection" in outcome.output


def test_optimize_selects_each_ranks_gpu_for_the_users_group(strict):
    def body(rank):
        users_own_group()
        selected = [0]
        torch.cuda.device_count, torch.cuda.set_device = lambda: 2, selected.append
        torch.cuda.current_device = lambda: selected[-1]
        optimize(lambda trial: 0.0, 1)
        return selected[-1]

    assert strict.run(body) == [0, 1]


def test_catch_gets_a_group_whose_watchdog_lets_a_peer_abort_and_that_has_the_users_options(strict):
    class Options:
        def __init__(self, is_high_priority_stream):
            self.is_high_priority_stream, self.config, self._timeout = (
                is_high_priority_stream,
                None,
                timedelta(seconds=60),
            )

    def body(rank):
        def init(backend, pg_options=None, device_id=None, **options):
            given.append((pg_options.is_high_priority_stream, vars(pg_options)["config"], device_id))
            stock(backend, **options)

        users_own_group()
        dist.group.WORLD.options = Options(True)
        vars(dist.group.WORLD.options)["config"] = "max_ctas=4"
        dist.group.WORLD.bound_device_id = torch.device("cpu", rank)
        given, stock = [], dist.init_process_group
        vars(dist)["init_process_group"] = init
        ends_process = optimize(lambda trial: dist.group.WORLD.ends_process, 1, catch=KeyError).best_value
        return ends_process, given == [(True, "max_ctas=4", torch.device("cpu", rank))]

    assert strict.agreed(body) == (0, True)


def test_a_trial_that_goes_on_with_another_device_keeps_its_random_state(ranks):
    """The fake device has a generator of its own. Stock would give the new device the state of an unused one."""

    def body(rank, resume):
        generator = torch.Generator().manual_seed(rank if resume is None else 99)
        torch.cpu.get_rng_state = lambda device: generator.get_state()
        torch.cpu.set_rng_state = lambda state, device: generator.set_state(state)
        model = toys.Regressor()
        model.first.register_forward_hook(lambda _, x, y: y * torch.rand(y.shape, generator=generator))
        trainer = toys.trainer(model, save_strategy="steps", save_steps=3)
        trainer.train(resume)
        return toys.weights(model)

    unbroken = ranks.agreed(lambda rank: body(rank, None))
    assert ranks.agreed(lambda rank: body(rank, "out/checkpoint-3")) == unbroken


def test_the_cache_is_emptied_before_nccl_connects_again(strict):
    def body(rank):
        events = []
        call.clear_device_cache = lambda: events.append("emptied")
        connect = group.Group.connect
        group.Group.connect = lambda self, op: (events.append(op), connect(self, op))

        def run_out(state, control):
            if rank == 1 and not Path("fired").exists():
                toys.fail(torch.OutOfMemoryError("CUDA out of memory."))

        toys.trainer(callbacks=[toys.On(pre_optimizer_step=run_out)], auto_find_batch_size=True).train()
        return events[events.index("the restart with a smaller batch") - 1]

    assert strict.agreed(body) == "emptied"


def test_metrics_by_batch_hold_two_rounds_and_never_go_through_the_host(strict):
    def body(rank):
        alive, most, moved = weakref.WeakSet(), [], []
        cpu = torch.Tensor.cpu
        torch.Tensor.cpu = lambda self: (moved.append(self.nbytes), cpu(self))[1]

        def widen(logits, labels):
            alive.add(wide := logits[:, None].repeat(1, 10_000))
            return wide

        def metrics(outputs, compute_result):
            most.append(len(alive))
            return {"rows": len(outputs.predictions)}

        options = {"compute_metrics": metrics, "preprocess_logits_for_metrics": widen}
        rows = toys.trainer(evaluation=toys.points(80), options=options, batch_eval_metrics=True).evaluate()[
            "eval_rows"
        ]
        return rows, max(most) <= 2, max(moved, default=0) < 10_000

    assert strict.agreed(body) == (8, True, True)


def test_the_twelfth_model_of_a_search_is_still_compiled_and_equal_models_are_compiled_once(ranks):
    def body(rank):
        ran, compiled = [], []

        def backend(graph, inputs):
            compiled.append(1)
            return lambda *args: (ran.append(1), graph(*args))[1]

        def objective(trial, dropout):
            ran.clear()
            model = toys.Regressor(dropout=dropout)
            model.middle[1] = torch.nn.Sequential(*[torch.nn.Tanh()] * round(1 + 100 * dropout))
            torch.compile(model, backend=backend)(**toys.collate(toys.points(4)))
            return len(ran)

        optimize(lambda trial: objective(trial, 0.0), 6)
        once = len(compiled)
        return once, [trial.value for trial in optimize(lambda trial: objective(trial, trial.number / 100), 12).trials]

    assert ranks.agreed(body, 1) == (1, [1] * 12)
