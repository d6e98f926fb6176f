"""`hf-ddp study report`: one HTML page that needs no network and no other file."""

from collections.abc import Iterable
from datetime import datetime
from html import escape
from pathlib import Path

import optuna

from hf_ddp_ext.cli.study import status
from hf_ddp_ext.cli.study.summary import Summary
from hf_ddp_ext.cli.study.usage import UsageError
from hf_ddp_ext.search.study.describe import PAGE_MARK, printable

# The browser itself then refuses any request that the page might make.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #202124; max-width: 1200px; margin: 2em auto; padding: 0 1em; }
h1, p, li { overflow-wrap: anywhere; }
h2 { margin: 1.4em 0 0.3em; }
p { margin: 0.3em 0; }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(360px, 100%), 1fr)); }
.figures > div { min-width: 0; }
.trials { max-height: 32em; overflow: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2em 0.8em; text-align: left; white-space: pre; border-bottom: 1px solid #e8eaed; }
th { position: sticky; top: 0; background: white; }
tr.best { background: #fdebd9; }
"""
_PLOTLY = {"displaylogo": False, "showSendToCloud": False, "responsive": True}


def write(study: optuna.Study, path: Path) -> str:
    path = path.expanduser()
    if path.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot overwrite the study itself
        raise UsageError(f"--output {str(path)!r} does not end in .html. Name a file such as report.html.")
    text = _page(Summary(study))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return f"The report is in {path}"


def _page(summary: Summary) -> str:
    name = printable(summary.name)
    written = f"Written on {datetime.now().astimezone():%Y-%m-%d at %H:%M %Z}."
    facts = [*summary.findings, summary.headline(), " ".join([written, *status.about_jobs(summary)])]
    parts = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        PAGE_MARK,
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{_each('title', [name])}\n<style>{_STYLE}</style>\n</head>\n<body>",
        _each("h1", [name]) + _each("p", facts),
        f'<h2>Trials, best first</h2>\n<div class="trials">{_table(summary)}</div>',
    ]
    if failures := status.about_failures(summary):
        parts.append(f"<h2>Failures by cause</h2>\n<ul>{_each('li', failures)}</ul>")
    return "\n".join([*parts, *_figures(summary), "</body>\n</html>\n"])


def _each(tag: str, texts: Iterable[str]) -> str:
    """All text of the study's own that is not in a figure reaches the page through here."""
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _table(summary: Summary) -> str:
    header, *rows = summary.table(summary.ranked())
    starts = ['<tr class="best">' if index < len(summary.best) else "<tr>" for index in range(len(rows))]
    body = "\n".join(f"{start}{_each('td', row)}</tr>" for start, row in zip(starts, rows, strict=True))
    return f"<table>\n<tr>{_each('th', header)}</tr>\n{body}\n</table>"


def _figures(summary: Summary) -> list[str]:
    from hf_ddp_ext.cli.study import plots  # the other actions do not wait for Plotly

    parts = []
    has_script = False
    for heading, note, figures in plots.sections(summary):
        parts.append(f'{_each("h2", [heading])}{_each("p", [note])}\n<div class="figures">')
        for figure in figures:
            parts.append(figure.to_html(_PLOTLY, include_plotlyjs=not has_script, full_html=False, default_height=360))
            has_script = True
        parts.append("</div>")
    return parts
