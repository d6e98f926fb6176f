"""The private part of argparse that we use."""

from argparse import Action, ArgumentParser


def flags_of(parser: ArgumentParser) -> dict[str, Action]:
    """Return each flag that the parser takes, spelt with its dashes."""
    return dict(parser._option_string_actions)
