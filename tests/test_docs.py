"""The manual's Python blocks run, its links lead somewhere, and its reference is whole."""

import dataclasses
import re

import pytest

import hf_ddp_ext
import toys
from commands import PROJECT
from hf_ddp_ext.search.options import Options

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_block(code):
    exec(code, {"train": toys.points(40), "validation": toys.points(9, 500), "build_model": toys.Regressor})


# The Ray lab runs the block on Ray's page.
@pytest.mark.sampled
@pytest.mark.parametrize(
    "code", [pytest.param(code, id=page.stem) for page in PAGES if page.stem != "ray" for code in blocks(page)]
)
def test_a_python_block_runs_on_two_ranks(ranks, code):
    ranks.run(lambda rank: run_block(code))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text(encoding="utf-8"))
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_name_and_option():
    text = (PROJECT / "docs" / "reference.md").read_text(encoding="utf-8")
    fields = [each.name for each in dataclasses.fields(hf_ddp_ext.DDPArgumentsMixin)]
    beyond_trainers = [each.name for each in dataclasses.fields(Options)][2:]
    assert [name for name in [*hf_ddp_ext.__all__, *fields, *beyond_trainers] if f"`{name}" not in text] == []
