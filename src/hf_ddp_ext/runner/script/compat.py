"""The private part of argparse that we use."""

from argparse import Action, ArgumentParser, _AppendAction


def flags_of(parser: ArgumentParser) -> dict[str, Action]:
    """Return each flag that the parser takes, spelt with its dashes."""
    return dict(parser._option_string_actions)


def appends(action: Action) -> bool:
    """Tell whether each use of a flag adds to a list."""
    return isinstance(action, _AppendAction)
