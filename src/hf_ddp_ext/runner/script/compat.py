"""The private part of argparse that we use."""

from argparse import PARSER, REMAINDER, Action, ArgumentError, ArgumentParser, Namespace, _AppendAction


def flags_of(parser: ArgumentParser) -> dict[str, Action]:
    """Return each flag that the parser takes, spelt with its dashes."""
    return dict(parser._option_string_actions)


def takes_the_rest(parser: ArgumentParser) -> bool:
    """Tell whether the last words of a command line may go to a sub-parser or a `REMAINDER`."""
    return any(action.nargs in (PARSER, REMAINDER) for action in parser._actions)


def use_flag(parser: ArgumentParser, namespace: Namespace, flag: str, texts: list[str]) -> None:
    """Do what the parser does when it meets a flag with these words after it."""
    action = flags_of(parser)[flag]
    try:
        action(parser, namespace, parser._get_values(action, texts), flag)
    except ArgumentError as error:
        parser.error(str(error))


def appends(action: Action) -> bool:
    """Tell whether each use of a flag adds to a list."""
    return isinstance(action, _AppendAction)
