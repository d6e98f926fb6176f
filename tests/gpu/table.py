"""Turns the results of `scripts/test-gpu` into a Markdown table.

python tests/gpu/table.py RESULTS.xml
"""

import sys
from xml.etree import ElementTree

import torch


def main(path):
    count = torch.cuda.device_count()
    where = f"NCCL, on {count} x {torch.cuda.get_device_name()}" if count else "the stand-in for NCCL, on CPUs: no GPU"
    print(f"Run on {where}, with torch {torch.__version__}.\n\n| Case | Result | Seconds | Figure |\n|---|---|---|---|")
    for case in ElementTree.parse(path).iter("testcase"):
        result = next((kind for kind in ("failure", "error", "skipped") if case.find(kind) is not None), "passed")
        figure = "".join(each.get("value") for each in case.iter("property"))
        name = case.get("name").removeprefix("test_").replace("_", " ")
        print(f"| {name} | {result} | {float(case.get('time')):.0f} | {figure} |")


if __name__ == "__main__":
    main(sys.argv[1])
