"""`hf-ddp study`: look at a search or steer it, through its storage. It imports neither torch nor transformers."""

import argparse
import io
import re
import sys
import warnings
from pathlib import Path

from hf_ddp_ext import masking
from hf_ddp_ext.cli.study.usage import UsageError

_ACTIONS = {
    "status": "show the best trial, the running ones, counts by state, failures by cause, and the time left",
    "stop": "let the running jobs finish their trials, and start no more",
    "add": "queue a trial with the given values; the sampler chooses the others",
    "report": "write one self-contained HTML page with the trials and their plots",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-ddp study", description="Look at an Optuna study, running or finished.")
    actions = parser.add_subparsers(dest="action", required=True)
    parsers = {name: actions.add_parser(name, help=text, description=text) for name, text in _ACTIONS.items()}
    for each in parsers.values():
        about = "a journal or SQLite file, its folder, or a database URL (default: the newest in hf-ddp-studies)"
        each.add_argument("storage", metavar="STORAGE", nargs="?", help=about)
        each.add_argument("--study-name", "--study_name", metavar="NAME", help="needed if there are several studies")
    parsers["status"].add_argument("--json", action="store_true", help="print JSON, with every trial")
    parsers["stop"].add_argument("--trial", type=int, metavar="N", help="end only this trial, and let the search go on")
    parsers["add"].add_argument("values", nargs="+", metavar="NAME=VALUE")
    parsers["report"].add_argument(
        "--output", type=Path, default=Path("report.html"), metavar="FILE.html", help="default: report.html"
    )
    return parser


def main(words: list[str]) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(words)
    if rest and (args.action != "add" or rest[0].startswith("-")):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if args.action == "add":  # argparse cannot tell an optional storage from the first value
        first, *others = filter(None, [args.storage, *args.values, *rest])
        is_value = re.fullmatch(r"[\w.-]+=.*", first) and not Path(first).exists()
        args.storage, args.values = (None, [first, *others]) if is_value else (first, others)
        if not args.values:
            parser.error("the following arguments are required: NAME=VALUE")
    from hf_ddp_ext.cli.study import html_report, opening, status, steering

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows cannot hold every name
    warnings.filterwarnings("ignore", "Choices for a categorical distribution")  # said of each stored list
    try:
        with opening.existing_study(args.storage, args.study_name, writing=args.action in ("stop", "add")) as study:
            if args.action == "status":
                said = status.as_json(study) if args.json else status.as_text(study)
            elif args.action == "stop":
                said = steering.stop(study) if args.trial is None else steering.end_trial(study, args.trial)
            elif args.action == "add":
                said = steering.add(study, args.values)
            else:
                said = html_report.write(study, args.output)
    except UsageError as error:
        print(f"hf-ddp study: {masking.mask(str(error))}", file=sys.stderr)
        return 2
    print(said)
    return 0
