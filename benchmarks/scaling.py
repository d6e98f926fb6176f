"""Costs that must not grow, and how long a failure takes to reach the other ranks.

python benchmarks/scaling.py trials    our cost for each trial, at 100 and at 1,000 trials
python benchmarks/scaling.py optimize  the cost of an empty objective, and what 200 trials with a trainer each leave
python benchmarks/scaling.py store     store traffic for each rank, with 16 and with 256 light clients
python benchmarks/scaling.py failure   seconds from an exception on one rank until the others are free
python benchmarks/scaling.py reader BANKING77_TRAIN_CSV
"""

import statistics
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import optuna
import psutil
import torch

PROJECT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(PROJECT / "tests"), str(PROJECT / "examples")]

import hf_ddp_ext  # noqa: E402
import toys  # noqa: E402
from harness import Ranks  # noqa: E402


def trials(ranks: Ranks) -> None:
    """The two sizes take turns, so that a machine whose speed drifts treats them alike."""

    def body(rank: int) -> dict[int, list[float]]:
        starts: list[float] = []
        trainer = toys.searcher(lambda: starts.append(time.perf_counter()) or toys.Regressor(), max_steps=2)
        options = {"sampler": optuna.samplers.RandomSampler(0), "pruner": optuna.pruners.NopPruner()}

        def search(size: int, count: int) -> list[float]:
            starts.clear()
            trainer.hyperparameter_search(
                toys.rate_space, n_trials=count, storage=f"{size}.log", load_if_exists=True, **options
            )
            return [after - before for before, after in pairwise(starts[:count])]

        seconds: dict[int, list[float]] = {100: [], 1000: []}
        for size in seconds:
            search(size, size - 40)
        for size in list(seconds) * 8:
            seconds[size] += search(size, 10)
        return seconds

    early, late = (1000 * statistics.median(each) for each in ranks.run(body, deadline=900)[0].values())
    print(f"A trial of two steps: {early:.1f} ms at 100 trials, {late:.1f} ms at 1,000; ratio {late / early:.2f}")


def optimize(ranks: Ranks) -> None:
    def body(rank: int) -> str:
        starts: list[float] = []
        usage: list[tuple[int, int, int]] = []
        hf_ddp_ext.optimize(lambda trial: starts.append(time.perf_counter()) or 0.0, 1000, storage="study.log")
        seconds = [after - before for before, after in pairwise(starts)]

        def train(trial: optuna.Trial) -> float:
            process = psutil.Process()
            usage.append((process.memory_info().rss >> 20, process.num_threads(), process.num_fds()))
            trainer = toys.trainer(
                toys.Regressor(2000), max_steps=2, learning_rate=trial.suggest_float("rate", 0, 1e-3)
            )
            return float(trainer.train().training_loss)

        hf_ddp_ext.optimize(train, 200, sampler=optuna.samplers.RandomSampler(0))
        return (
            f"An empty objective: {1000 * statistics.mean(seconds[50:150]):.1f} ms at 100 trials, "
            f"{1000 * statistics.mean(seconds[-100:]):.1f} ms at 1,000\n"
            f"MiB, threads and descriptors with a trainer in each trial: {usage[20]} at trial 20, {usage[-1]} at 200"
        )

    print(ranks.run(body, deadline=600)[0])


def store(ranks: Ranks) -> None:
    """Real watchers, each with a connection of its own, but in one process and with no model."""

    def body(rank: int, count: int) -> list[str]:
        from hf_ddp_ext.distributed import store as stores
        from hf_ddp_ext.distributed.group import Group
        from hf_ddp_ext.environments import network
        from hf_ddp_ext.monitor.local_peers import StatusFile
        from hf_ddp_ext.monitor.position import Position, Wait
        from hf_ddp_ext.monitor.watcher import Watcher

        tally: Counter[str] = Counter()

        class Counting:
            def __init__(self) -> None:
                self._client = stores.connect("127.0.0.1", port, 60)

            def clone(self) -> "Counting":
                return Counting()

            def __getattr__(self, name: str) -> Any:
                def call(*args: Any) -> Any:
                    result = getattr(self._client, name)(*args)
                    tally.update(
                        requests=1, bytes=sum(len(part) for part in (*args, result) if isinstance(part, str | bytes))
                    )
                    return result

                return call

        server = stores.serve(port := network.free_port())
        clients = []
        for index in range(count):
            network.machine = lambda index=index: f"host {index}"
            keys, box = stores.Store(Counting()), StatusFile()
            group = Group(keys, None, index, count)
            position = Position(index, group, box)
            clients.append((position, Watcher(keys, index, count, group, position, box, lambda key, report: None), box))
        lines = []
        for label in ("training", "all but one waiting"):
            time.sleep(6)
            tally.clear()
            time.sleep(10)
            requests, size = (tally[name] / count / 10 for name in ("requests", "bytes"))
            lines.append(f"{count} ranks, {label}: {requests:.1f} requests and {size:.0f} bytes a second for each")
            for position, _, _ in clients[1:]:
                position.wait = Wait("a step", range(count), False, "all.0", 1, (0, 0), "a gather")
        for _, watcher, box in clients:
            watcher.stop()
            box.remove()
        del server
        return lines

    for count in (16, 256):
        print(*ranks.run(lambda rank, count=count: body(rank, count), 1, deadline=300)[0], sep="\n")


def failure(ranks: Ranks) -> None:
    def body(rank: int) -> tuple[list[float], list[float]]:
        numbers: list[int] = []
        raised: list[float] = []
        freed: list[float] = []

        def step(state: Any, control: Any) -> None:
            if numbers[-1] < 20 and rank == 1:
                raised.append(time.time())
                raise KeyError
            if numbers[-1] >= 10 and numbers[-1] < 20:
                torch.distributed.barrier()

        spy = toys.On(step_end=step, train_end=lambda *_: freed.append(time.time()))
        trainer = toys.searcher(
            lambda trial: numbers.append(trial and trial.number) or toys.Regressor(), callbacks=[spy]
        )
        trainer.hyperparameter_search(toys.rate_space, n_trials=21, catch=KeyError)
        return raised, freed

    results = ranks.run(body, 3)
    delays = [max(freed[number] for _, freed in results) - moment for number, moment in enumerate(results[1][0])]
    print(
        f"Until all of 3 ranks have a new group, at most: {max(delays[:10]):.2f} s from our own waits, "
        f"{max(delays[10:]):.2f} s from a user's barrier"
    )


def reader(ranks: Ranks) -> None:
    from common.tables import Column, read

    header, _, rows = Path(sys.argv[2]).read_bytes().partition(b"\n")
    wanted = [Column("", ["text"]), Column("", ["category"])]
    for times in (1, 10):
        (path := ranks.folder / "rows.csv").write_bytes(header + b"\n" + rows * times)
        began = time.perf_counter()
        read(path, wanted)
        seconds = time.perf_counter() - began
        tracemalloc.start()
        read(path, wanted)
        print(
            f"{path.stat().st_size / 2**20:.1f} MiB: {seconds:.2f} s, "
            f"{tracemalloc.get_traced_memory()[1] / 2**20:.0f} MiB at the peak"
        )
        tracemalloc.stop()


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (trials, optimize, store, failure, reader)}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[sys.argv[1]](Ranks(folder))
