"""No token or password reaches a log, a printed command, a study or a report."""

import shlex

import pytest

import toys
from hf_ddp_ext import masking
from hf_ddp_ext.monitor.report import FILE_NAME
from sweeps import ARGS, KEPT, sweep, trials

FAILING = """
import argparse, runpy, sys
parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--token", "--service_token", "--pad_token", "--fault"):
    parser.add_argument(flag)
own, sys.argv[1:] = parser.parse_known_args()
if own.fault == "leak":
    raise RuntimeError(f"Neither {own.token} nor {own.service_token} opens postgresql://me:SECRET-3@db/runs")
runpy.run_path(%r, run_name="__main__")
"""


@pytest.mark.parametrize(
    "text",
    [
        "Invalid token hf_SECRETabcdefghijklmnopqrstuvwxyz.",
        "Invalid token hf_oauth_abcdefghij.klmnopqrst-SECRET",
        "{'authorization': 'Bearer SECRET.abc'}",
        "mysql+pymysql://me:a@/SECRET@db:3306/runs",
        "postgresql://db/runs?user=me&password=SECRET",
        "https://host/file?name=a&access_token=SECRET",
        "unrecognized arguments: --width 3 --hub-token SECRET",
        "not used: ['--token', 'SECRET']",
        """Arguments(seed=1, hub_token='SECRET') {"api_key": "SECRET"}""",
        "the variable's value, SECRET-of-the-variable, was refused",
    ],
)
def test_secrets_are_found_in_text(text, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "SECRET-of-the-variable")
    assert "SECRET" not in masking.mask(text) and masking.MASK in masking.mask(text)


def test_other_text_and_flags_stay_as_they_are():
    text = "Unexpected token at http://host:8080/a@b, with pad_token='pad', max_tokens=512 and hf_ddp_ext_report.json"
    assert masking.mask(text) == text
    words = shlex.split("a.py --eos_token END --pad-token=PAD --own_token '<x>' --use_auth_token true --token --seed 1")
    assert masking.mask_command(words) == words
    assert masking.mask_command(["--token", "abc", "hub.token=abc"]) == ["--token", "***", "hub.token=***"]
    assert [masking.mask_value("own_token", value) for value in ("<x>", "None", "abc")] == ["<x>", "None", "***"]


def test_a_script_may_put_numbers_among_its_arguments(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--seed", 1, "--token", "SECRET-of-the-flag"])
    assert masking.mask("SECRET-of-the-flag was refused") == "*** was refused"


def test_a_sweep_shows_and_stores_no_secret(ranks):
    (ranks.folder / "train.py").write_text(FAILING % str(ARGS[0]))
    text = "method: grid\nparameters:\n  fault: {values: [none, leak]}\n  service_token: {value: SECRET-1}\n"
    output = sweep(ranks, text, "train.py", *ARGS[1:], "--token", "SECRET-2", "--pad_token=PAD")
    assert "Neither *** nor *** opens postgresql://me:***@db/runs" in trials(ranks)[1].user_attrs["traceback"]
    assert "SECRET" not in output + (ranks.folder / KEPT / "study.log").read_text()
    assert "SECRET" not in "".join(path.read_text() for path in ranks.folder.glob(f"{KEPT}/result.*"))
    assert "--token '***' --pad_token=PAD" in output


def test_a_report_holds_no_token_of_the_arguments(ranks):
    def body(rank):
        def fail():
            if rank == 1:
                error = OSError(f"{trainer.args.hub_token} was refused")
                error.sent = trainer.args.hub_token
                toys.fail(error)

        trainer = toys.trainer(hub_token="SECRET-of-the-hub", callbacks=[toys.at_step(1, fail)])
        with pytest.raises(OSError) as caught:
            trainer.train()
        return caught.value.sent

    assert ranks.run(body) == ["***", "SECRET-of-the-hub"]
    report = (ranks.folder / "out" / FILE_NAME).read_text()
    assert "*** was refused" in report and "SECRET" not in report
