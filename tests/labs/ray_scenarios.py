"""Run by test_ray.py, inside a network namespace. Do not run it outside one: Ray contacts other addresses."""

import json
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import optuna
import pytest
import ray
import torch
from ray.cluster_utils import Cluster
from ray.train import Checkpoint, RunConfig, ScalingConfig, UserCallback
from ray.train.torch import TorchTrainer

import hf_ddp_ext
import hf_ddp_ext.ray as ours
import test_docs
import toys
from harness import wait_for
from hf_ddp_ext.ray import worker

HERE = Path.cwd()


def config(**options):
    return RunConfig(storage_path=str(HERE / "runs"), **options)


def die_once():
    if not (HERE / "killed").exists():
        (HERE / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def resources(cluster):
    with pytest.raises(ValueError) as caught:
        ours.run(print, num_workers=5, use_gpu=True)
    words = " ".join(str(caught.value).split())
    assert "asked for, each 0 1 5" in words and "node 127.0.0.2 2 1 1" in words and "num_workers=2" in words, words
    with pytest.raises(ValueError, match="Not even one fits"):  # there are two GPUs, but not on one node
        ours.check_resources(ScalingConfig(num_workers=1, use_gpu=True, resources_per_worker={"GPU": 2}))

    holder = ray.util.placement_group([{"GPU": 1}])
    holder.wait(30)
    both = ScalingConfig(num_workers=2, use_gpu=True)
    with pytest.raises(TimeoutError, match="still busy"):
        ours.check_resources(both, wait_timeout=2)
    threading.Timer(2, ray.util.remove_placement_group, [holder]).start()
    ours.check_resources(both, wait_timeout=60)


def reports(cluster):
    """A plain loop under join(), in the user's own TorchTrainer."""

    class Record(UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            with (HERE / "delivered").open("a") as file:
                print(json.dumps(metrics), file=file)

    def loop():
        rank = ray.train.get_context().get_world_rank()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        with model.join():
            for batch in range(1, [5, 9][rank] + 1):
                loss = model(torch.ones(2)).sum()
                loss.backward()
                if batch % 2 == 0:
                    with tempfile.TemporaryDirectory() as folder:
                        Path(folder, "batch").write_text(str(batch))
                        ours.report(
                            {"batch": batch, "loss": loss}, Checkpoint.from_directory(folder) if batch == 8 else None
                        )

    result = TorchTrainer(
        loop, scaling_config=ScalingConfig(num_workers=2), run_config=config(callbacks=[Record()])
    ).fit()
    delivered = [json.loads(line) for line in (HERE / "delivered").read_text().splitlines()]
    assert [[each[rank]["batch"] for each in delivered if each[rank]] for rank in range(2)] == [[2, 4], [2, 4, 6, 8]]
    assert Path(result.checkpoint.path, "batch").read_text() == "8" and result.metrics["batch"] == 8


def uneven_shards_and_a_kill(cluster):
    shards = [toys.points(7), toys.points(18, 100)]
    as_arrays = [
        [{name: torch.as_tensor(value).numpy() for name, value in row.items()} for row in shard] for shard in shards
    ]

    def train():
        import toys

        rank = ray.train.get_context().get_world_rank()
        shard = ray.train.get_dataset_shard(f"rank{rank}").iter_torch_batches(batch_size=4, dtypes=torch.float32)
        steps = []

        def step(state, control):
            steps.append(state.global_step)
            if rank == 1 and state.global_step == 4:
                die_once()

        def small_device(hidden, row):
            if rank == 0 and len(row) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        settings = toys.SGD | {"max_steps": 10, "save_strategy": "steps", "save_steps": 3, "auto_find_batch_size": True}
        model = toys.Regressor(spy=small_device)
        trainer = toys.trainer(
            model,
            callbacks=[toys.On(step_end=step)],
            train=shard,
            evaluation=shard,
            output_dir=tempfile.mkdtemp(),
            **settings,
        )
        trainer.train()
        return toys.weights(model), steps, trainer.evaluate()["eval_loss"]

    ray.data.DataContext.get_current().execution_options.preserve_order = True
    datasets = {f"rank{rank}": ray.data.from_items(rows, override_num_blocks=1) for rank, rows in enumerate(as_arrays)}
    unsplit = ray.train.DataConfig(datasets_to_split=[])
    result = ours.run(train, 2, False, datasets=datasets, dataset_config=unsplit, max_failures=1, run_config=config())
    model = toys.Regressor()
    expected = toys.reference(model, toys.global_batches(shards, 4) * 2)[0]
    loss = model(**toys.collate(shards[0] + shards[1]))["loss"].item()
    assert result.return_value == (toys.close_to(expected), list(range(4, 11)), toys.close_to(loss))
    assert (
        result.metrics["eval_loss"] == toys.close_to(loss) and Path(result.checkpoint.path, "rng_state_1.pth").exists()
    )


def search_and_a_kill(cluster):
    def search():
        import toys

        rank, trials = ray.train.get_context().get_world_rank(), []

        def step(state, control):
            if rank == 1 and trials[-1].number == 3:
                die_once()
            if rank == 1 and trials[-1].number == 1:
                raise KeyError("a failed trial")

        trainer = toys.searcher(
            lambda trial: trials.append(trial) or toys.Regressor(),
            callbacks=[toys.On(step_end=step)],
            output_dir=str(HERE / "out"),
        )
        space = lambda trial: toys.rate_space(trial) | {"learning_rate": 1e-9 if trial.number == 5 else 0.05}  # noqa: E731
        best = trainer.hyperparameter_search(space, n_trials=5, catch=KeyError, pruner=optuna.pruners.MedianPruner(1))
        states = toys.states(trainer)
        toys.searcher(output_dir=str(HERE / "out")).hyperparameter_search(
            toys.rate_space, n_trials=4, ranks_per_trial=1
        )
        study = hf_ddp_ext.optimize(lambda trial: toys.trainer(output_dir=str(HERE / "out")).train().training_loss, 2)
        assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 2
        return best, states

    result = ours.run(search, 2, False, max_failures=1, run_config=config())
    best, states = result.return_value
    assert states == ["COMPLETE", "FAIL", "COMPLETE", "FAIL", "COMPLETE", "PRUNED"], states
    assert best.run_id == "0" and result.metrics_dataframe["best_run"].dropna().iloc[0]["objective"] == best.objective


def the_manual(cluster):
    (code,) = test_docs.blocks(test_docs.PROJECT / "docs" / "ray.md")
    test_docs.run_block(code)


def node_dies(cluster):
    def train():
        import toys

        steps = []

        def step(state, control):
            steps.append(state.global_step)
            if state.global_step == 4 and not (HERE / "waiting").exists():
                (HERE / "waiting").touch()
                time.sleep(300)

        trainer = toys.trainer(
            callbacks=[toys.On(step_end=step)], output_dir=tempfile.mkdtemp(), save_strategy="steps", save_steps=3
        )
        trainer.train()
        where = worker.history.actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id())
        return steps, ray.get(where)

    def replace_node():
        wait_for((HERE / "waiting").exists, 300)
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        cluster.add_node(num_cpus=2, node_ip_address="127.0.0.3")
        time.sleep(600)  # the node's processes end with the thread that started them

    threading.Thread(target=replace_node, daemon=True).start()
    result = ours.run(train, use_gpu=False, resources_per_worker={"CPU": 2}, max_failures=2, run_config=config())
    assert result.return_value == ([4, 5, 6], ray.get_runtime_context().get_node_id())


if __name__ == "__main__":
    two_nodes = Cluster(shutdown_at_exit=False)  # with it, only the main thread can add a node
    for address in ("127.0.0.1", "127.0.0.2"):
        two_nodes.add_node(
            num_cpus=2, num_gpus=1, node_ip_address=address, include_dashboard=False, object_store_memory=200 << 20
        )
    ray.init(two_nodes.address)
    globals()[sys.argv[1]](two_nodes)
    ray.shutdown()
    two_nodes.shutdown()
    print(sys.argv[1], "holds", flush=True)
