"""A healthy job on an overloaded machine must raise no alarm.

python tests/overload.py --minutes 10
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import toys
from harness import Ranks
from hf_ddp_ext import distributed_concat

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--spinners", type=int, default=2 * os.cpu_count(), help="busy loops to run beside the job")
    options = parser.parse_args()
    seconds = 60 * options.minutes

    def work(rank):
        """Searches, training and evaluation on uneven shards, with a hang timeout far below the default."""
        own = toys.with_loader(toys.loader(toys.points(20 + 40 * rank)))
        trainer = toys.searcher(cls=own, ddp_hang_timeout=10, **toys.KEEPING_BEST | {"max_steps": 20})
        began, rounds = time.monotonic(), 0
        while not distributed_concat(time.monotonic() - began > seconds).any():
            trainer.hyperparameter_search(toys.rate_space, n_trials=3, ranks_per_trial=[3, 1][rounds % 2])
            trainer.train()
            rounds += 1
        return rounds

    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(options.spinners)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            ranks = Ranks(folder)
            rounds = ranks.agreed(work, 3, deadline=seconds + 300)
    finally:
        for spinner in spinners:
            spinner.kill()
    assert "Still waiting" not in ranks.output, ranks.output[-4000:]
    print(f"No alarm in {rounds} rounds; load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
