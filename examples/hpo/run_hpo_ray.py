"""The search of run_hpo.py on Ray Train. It takes the same options, and --num_workers.

python examples/hpo/run_hpo_ray.py --num_workers 2 --output_dir out/hpo
"""

import argparse
from pathlib import Path
from typing import Any

import ray

import hf_ddp_ext.ray

_PATH_FLAGS = ("--output_dir", "--train_file", "--validation_file")


def search(config: dict[str, Any]) -> dict[str, Any]:
    from hpo import run_hpo

    return run_hpo.main(config["argv"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--num_workers", type=int, help="default: as many as fit")
    for flag in _PATH_FLAGS:
        parser.add_argument(flag, type=Path, required=flag == "--output_dir")
    options, argv = parser.parse_known_args()
    # Workers run in a folder of Ray's own.
    argv += [f"{flag}={path.resolve()}" for flag in _PATH_FLAGS if (path := getattr(options, flag[2:]))]
    ray.init(runtime_env={"working_dir": str(Path(__file__).resolve().parent.parent)})
    result = hf_ddp_ext.ray.run(search, options.num_workers or "auto", train_loop_config={"argv": argv}, max_failures=2)
    print(result.return_value)
