"""What one machine with GPUs should show. Each case notes its figure for the table of `scripts/test-gpu`."""

import statistics
import time
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist

import memory
import sweeps
import toys
from hf_ddp_ext import optimize
from toys import SGD, Regressor, close_to, points, trainer, weights

pytestmark = pytest.mark.machine
RANKS = min(8, max(2, torch.cuda.device_count()))
TOO_MUCH = 1 << 46


def allocate_too_much(like):
    toys.fire()
    torch.empty(TOO_MUCH, dtype=torch.uint8, device=like.device)


def test_uneven_shards_match_one_process(ranks, record_property):
    shards = [points(18 if rank else 5, 100 * rank) for rank in range(RANKS)]

    def body(rank):
        trained = trainer(cls=toys.with_loader(toys.loader(shards[rank])), max_steps=5, **SGD)
        trained.train()
        return dist.get_backend(), weights(trained.model)

    backend, found = ranks.agreed(body, RANKS)
    record_property("figure", f"{RANKS} ranks on {backend}")
    assert "nccl" in backend and found == close_to(toys.reference(Regressor(), toys.global_batches(shards, 4))[0], 1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_gives_stocks_weights(ranks, record_property, precision):
    """The scaler begins so high that the first steps overflow, and must be skipped on all ranks."""

    def body(rank, stock):
        toys.arguments(**{precision: True})  # starts the group, for stock too
        settings = SGD | {precision: True, "gradient_accumulation_steps": 2, "max_steps": 8}
        trained = trainer(toys.language_model(), stock=stock, train=toys.sentences(128, 0, "tokens"), **settings)
        if precision == "fp16":
            scaler = torch.amp.GradScaler(trained.args.device.type, init_scale=2.0**127, backoff_factor=2.0**-30)
            trained.accelerator.scaler = scaler
            trained.model.lm_head.register_forward_hook(lambda module, x, y: y.half().float())
        trained.train()
        return weights(trained.model), scaler.get_scale() if precision == "fp16" else 1

    (ours, scale), (stocks, stock_scale) = (ranks.agreed(partial(body, stock=stock)) for stock in (False, True))
    record_property("figure", f"weights within {max(abs(a - b) for a, b in zip(ours, stocks, strict=True)):.1g}")
    assert ours == close_to(stocks, 5e-3) and ours != weights(toys.language_model()) and scale == stock_scale < 2**20


def test_out_of_memory_in_a_step_is_mended(ranks):
    def body(rank, is_limited):
        spy = lambda hidden, row: is_limited and rank == 1 and len(row) > 4 and allocate_too_much(hidden)  # noqa: E731
        trained = trainer(Regressor(spy=spy), auto_find_batch_size=True, per_device_train_batch_size=8, **SGD)
        trained.train()
        return weights(trained.model)

    expected = ranks.agreed(partial(body, is_limited=False))
    assert ranks.agreed(partial(body, is_limited=True)) == close_to(expected, 1e-4)
    assert toys.fired_at(ranks.folder) and "Rank 1 ran out of memory" in ranks.output


def test_out_of_memory_in_a_trial_aborts_it_and_the_next_trial_is_right(ranks):
    """Rank 1 fails in its forward pass, so the others wait in the sum of the gradients and must be aborted."""

    def body(rank):
        def objective(trial):
            def spy(hidden, row):
                if trial.number == 1 and rank == 1 and trained.state.global_step == 2:
                    allocate_too_much(hidden)

            trained = trainer(Regressor(spy=spy), **SGD)
            trained.train()
            return trained.evaluate()["eval_loss"]

        return [trial.value for trial in optimize(objective, 3, catch=RuntimeError).trials]

    first, failed, last = ranks.agreed(body, RANKS)
    assert toys.fired_at(ranks.folder) and failed is None and last == close_to(first, 1e-5)


def test_a_sweeps_agents_hold_no_cuda_context(ranks, record_property):
    def body(rank):
        code = sweeps.agent(["sweep", "--ranks-per-trial=1", "sweep.yaml", "train.py"])
        has_context = any(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))) if on_gpu else False
        return code, has_context or torch.cuda.is_initialized(), psutil.Process().memory_info().rss

    on_gpu = bool(torch.cuda.device_count())
    sweeps.write(ranks, sweeps.TRAIN, "print('DEVICE', args.device.type)")
    (ranks.folder / "sweep.yaml").write_text(sweeps.grid(sweeps.RATES))
    results = ranks.run(body, RANKS, deadline=200)
    record_property("figure", f"{max(rss for *_, rss in results) >> 20} MiB of host memory for each agent")
    assert {result[:2] for result in results} == {(0, False)} and sweeps.study(ranks).best_trial.number == 1
    assert f"DEVICE {'cuda' if on_gpu else 'cpu'}" in sweeps.log_of(ranks, 0)


@pytest.mark.parametrize("parallel", [1, 2])
def test_tune_with_no_launcher(ranks, record_property, parallel):
    """With several GPUs, one trial at a time uses DataParallel, and two at a time have half of the cards each."""
    script = "SETTINGS |= {'learning_rate': 1e-3, 'max_steps': 24}" + sweeps.BUILD
    sweeps.write(ranks, script, "print('CARDS', args.n_gpu)\ntrainer.train()\ntrainer.save_model('final')")
    sweeps.command(ranks, ["tune", f"--parallel={parallel}", "train.py"], parallel, deadline=400)
    result = sweeps.result_of(ranks, "train")
    cards = int((ranks.folder / "hf-ddp-studies/train/run-0/output.log").read_text().split("CARDS")[1].split()[0])
    record_property("figure", f"{cards} card(s) a trial, verdict {result['verdict']['outcome']}")
    assert cards == max(min(1, torch.cuda.device_count()), torch.cuda.device_count() // parallel)
    advised = result["sides"]["best" if result["values"] else "baseline"]
    assert result["final_score"] == close_to(advised["scores"][0], 1e-4)
    assert result["model"] == "final"


def test_memory_across_30_lora_trials(ranks, record_property):
    peft = pytest.importorskip("peft")

    def model_init():
        return peft.get_peft_model(toys.language_model(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))

    data = {"train": toys.sentences(16, 0, "tokens"), "evaluation": toys.sentences(4, 50, "tokens")}
    build = partial(trainer, max_steps=1, label_names=["labels"], **data)
    early, late = ranks.run(lambda rank: memory.after_3_and_30_trials("search", build, model_init), deadline=200)[0]
    record_property("figure", f"{early[0]:,} bytes after 3 trials, and {late[0]:,} after 30")
    assert late == early


def test_a_steps_time_beside_stocks(ranks, record_property):
    """The times are only reported. What is checked is that both have done the same work."""

    def body(rank):
        toys.arguments()
        found = {False: [], True: []}
        sizes = (
            {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6} if torch.cuda.device_count() else {}
        )
        for stock in (True, False, False, True):
            times = []
            clock = toys.On(step_end=lambda *_, times=times: times.append(time.perf_counter()))
            trained = trainer(
                toys.classifier(**sizes), stock=stock, callbacks=[clock], train=toys.sentences(64), max_steps=40
            )
            assert trained.train().global_step == len(times) == 40
            found[stock].append((times[-1] - times[10]) / 29)
        return statistics.mean(found[False]), statistics.mean(found[True])

    ours, stock = ranks.run(body, RANKS, deadline=200)[0]
    record_property("figure", f"{1000 * ours:.1f} ms, which is {ours / stock:.2f} times stock's")
