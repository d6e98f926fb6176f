"""The command line of the long seeded checks. Each is a module with `draw(seed)` and `check(seed, folder)`."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor


def run_seeds(module, count):
    parser = argparse.ArgumentParser(description=module.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, help="run only these")
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="jobs at a time")
    options, failed = parser.parse_args(), []
    seeds = options.seeds or range(options.first, options.first + options.count)

    def one(seed):
        with tempfile.TemporaryDirectory() as folder:
            try:
                module.check(seed, folder)
            except AssertionError as error:
                failed.append(seed)
                lines = [line for line in str(error).splitlines() if "Error" in line][:2] or [str(error)]
                print(
                    f"FAILED seed {seed}: {module.draw(seed)}", *(line[:700] for line in lines), sep="\n  ", flush=True
                )

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(one, seeds))
    print(f"{len(seeds) - len(failed)} passed, {len(failed)} failed {sorted(failed) or ''}")
    sys.exit(bool(failed))
