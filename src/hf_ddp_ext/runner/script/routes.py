"""Giving values to a script that was not written to take them.

Each name goes by the first route that the script has: a flag of its parser, a Hydra key, `wandb.config`, a constant at
the top of the script, or a field of its training arguments. `Class.field` reaches a field of any other config. The
routes are found while the script runs, since a value must pass each of them before it can reach the next.
"""

import argparse
import ast
import dataclasses
import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.patching import apply_for_good, when_imported
from hf_ddp_ext.runner.script import compat, flags, hooks, hydra_config
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.script.source import Source, top_level_assignments
from hf_ddp_ext.runner.script.wandb_config import WandbConfig

FLAG, HYDRA, WANDB, CONSTANT, FIELD = ORDER = ("a flag", "a Hydra key", "wandb.config", "a constant", "a field")
OUTPUT = "output_dir"
_CLASS_FIELD = re.compile(r"([A-Z]\w*)\.(\w+)")
_CONFIG_LIBRARIES = ("transformers", "peft", "trl", "sentence_transformers")
_ROUTES_IN_SCRIPT = "__hf_ddp_routes__"


class Routes:
    """One run of a script with these values.

    The names in `withheld` get their values only where the script has none of its own. `output_dir` is given only to a
    script that has a flag for it.
    """

    def __init__(
        self, script: Script, values: Mapping[str, Value], withheld: Collection[str] = (), output_dir: str | None = None
    ) -> None:
        self._script = script
        self._values = dict(values)
        self._withheld = withheld
        self._output_dir = output_dir
        self.source = Source(script)
        self.taken: dict[str, str] = {}
        """The route of each name that has found one."""
        self.own: dict[str, dict[str, object]] = {route: {} for route in ORDER}
        """By route, all names that the script has shown so far, with its own values."""
        self.left_over: list[str] = []
        """Words of the command line that the last parser did not know."""
        self.on_parse: Callable[[argparse.ArgumentParser, Callable[[Mapping[str, Value]], object]], None] | None = None
        """It is called with each parser, and a function that tries other values on it."""
        self.wandb = WandbConfig(self._values, withheld, partial(self._take, WANDB), self.own[WANDB])

    def run(self, arguments: Sequence[str], given: Collection[str] = ()) -> None:
        """Run the script. The names in `given` stand among its arguments already."""
        self.taken |= dict.fromkeys(given, FLAG)
        arguments = [*arguments, *self._unseen_flags()]
        hooks.install()
        hooks.before_arguments.insert(0, self._set_arguments)
        apply_for_good(argparse.ArgumentParser, "parse_known_args", self.parse)
        hydra_config.watch(self._waiting_for_hydra, partial(self._take, HYDRA), self.own[HYDRA], self._withheld)
        self._watch_classes()
        self._script.run(arguments, self._rewrite, {_ROUTES_IN_SCRIPT: self})

    def refuse_lost_names(self) -> None:
        """Call it when the script is about to train."""
        for name in self._values:
            if name not in self.taken and not (self.wandb.has_run and name in self.source.words()):
                known = [each for names in self.own.values() for each in names]
                raise SetupError(
                    f"{self._script.name} has no flag, Hydra key, wandb.config key, constant or training argument "
                    f"called {name!r}.{nearest(name, known)} For a field of another config, write it as LoraConfig.r."
                )
            self.taken.setdefault(name, WANDB)

    def _take(self, route: str, name: str) -> bool:
        """Note that a name has this route. Return whether its value should be given there."""
        self.taken[name] = min(self.taken.get(name, route), route, key=ORDER.index)
        return self.taken[name] == route and name not in self._withheld

    # Flags.

    def _unseen_flags(self) -> list[str]:
        """A parser other than argparse gets the names that the script's text mentions, as W&B would write them."""
        if not self.source.parses_flags_unseen:
            return []
        names = [name for name in self._values if name not in self.taken and self.source.may_have_flag(name)]
        self.taken |= dict.fromkeys(names, FLAG)
        return [f"--{name}={flags.as_text(self._values[name])}" for name in names]

    def parse(
        self,
        original: Callable[..., tuple[argparse.Namespace, list[str]]],
        parser: argparse.ArgumentParser,
        args: Sequence[str] | None = None,
        namespace: argparse.Namespace | None = None,
    ) -> tuple[argparse.Namespace, list[str]]:
        words = sys.argv[1:] if args is None else list(args)

        def parse_with(values: Mapping[str, Value], into: argparse.Namespace | None = None) -> Any:
            given = {found[0]: (found[1], values[name]) for name in values if (found := flags.find(parser, name))}
            ours = [word for flag, (action, value) in given.items() for word in flags.words_for(flag, action, value)]
            for action, _ in given.values():
                action.required = False
            end = words.index("--") if "--" in words else len(words)
            parsed, rest = original(parser, [*words[:end], *ours, *words[end:]], into)
            flags.set_wordless(parsed, given)
            return parsed, rest

        values = self._for_parser(parser, words)
        if self.on_parse:
            self.on_parse(parser, lambda others: parse_with(values | dict(others)))
        parsed, self.left_over = parse_with(values, namespace)
        for flag, action in compat.flags_of(parser).items():
            if flag.startswith("--") and hasattr(parsed, action.dest):
                self.own[FLAG].setdefault(flag[2:], getattr(parsed, action.dest))
        return parsed, list(self.left_over)

    def _for_parser(self, parser: argparse.ArgumentParser, words: list[str]) -> dict[str, Value]:
        values: dict[str, Value] = {}
        for name, value in self._values.items():
            if found := flags.find(parser, name):
                flag, action = found
                has_own = any(word.partition("=")[0] == flag for word in words) or action.default is not None
                if self._take(FLAG, name) or not has_own:
                    values[name] = value
        return values | ({} if self._output_dir is None else {OUTPUT: self._output_dir})

    def _waiting_for_hydra(self) -> dict[str, Value]:
        return {name: value for name, value in self._values.items() if self.taken.get(name) != FLAG}

    # Constants, and the script's own classes.

    def _rewrite(self, tree: ast.Module) -> None:
        """Send the first value of each constant through `constant`, and each class through `config_class`."""
        routes = ast.Name(_ROUTES_IN_SCRIPT, ast.Load())
        for name, node in dict(reversed(list(top_level_assignments(tree)))).items():
            if node.value and (name in self._values or isinstance(node.value, ast.Constant)):
                call = ast.Call(ast.Attribute(routes, "constant", ast.Load()), [ast.Constant(name), node.value], [])
                node.value = ast.copy_location(call, node.value)
        for each in ast.walk(tree):
            if isinstance(each, ast.ClassDef) and self._fields_of(each.name):
                each.decorator_list.insert(
                    0, ast.copy_location(ast.Attribute(routes, "config_class", ast.Load()), each)
                )
        ast.fix_missing_locations(tree)

    def constant(self, name: str, own: object) -> object:
        self.own[CONSTANT][name] = own
        return _like(own, self._values[name]) if name in self._values and self._take(CONSTANT, name) else own

    # Fields.

    def _fields_of(self, class_name: str) -> dict[str, str]:
        """Return, for each field of a class that has a value, the name of that value."""
        matches = filter(None, map(_CLASS_FIELD.fullmatch, self._values))
        return {match[2]: match[0] for match in matches if match[1] == class_name}

    def _set_arguments(self, args: Any) -> None:
        """Before `__post_init__`, so that all that it derives follows."""
        fields = [each.name for each in dataclasses.fields(args) if each.init]
        names = {field: field for field in fields if field in self._values}
        for cls in type(args).__mro__:
            names |= {field: name for field, name in self._fields_of(cls.__name__).items() if field in fields}
        for field in fields:
            self.own[FIELD].setdefault(field, getattr(args, field))
        for field, name in names.items():
            if self._take(FIELD, name):
                setattr(args, field, _like(getattr(args, field), self._values[name]))

    def _watch_classes(self) -> None:
        imports = self.source.imports()
        for class_name in {match[1] for match in map(_CLASS_FIELD.fullmatch, self._values) if match}:
            homes = [module for module, names in imports.items() if class_name in names]
            for home in dict.fromkeys([*homes, *_CONFIG_LIBRARIES]):
                when_imported(home, partial(self._look_for_class, class_name))

    def _look_for_class(self, name: str, module: ModuleType) -> None:
        cls = getattr(sys.modules[module.__name__], name, None)  # transformers puts a lazy module in its own place
        if isinstance(cls, type) and not hasattr(cls.__init__, _ROUTES_IN_SCRIPT):  # type: ignore[misc]
            self.config_class(cls)

    def config_class(self, cls: type[Any]) -> type:
        if any(each.__name__ == "TrainingArguments" for each in cls.__mro__):
            return cls
        parameters = inspect.signature(cls.__init__).parameters
        for known in [*parameters, *vars(cls)]:
            self.own[FIELD].setdefault(f"{cls.__name__}.{known}", None)
        for field, name in self._fields_of(cls.__name__).items():
            # A class of plain attributes is often read without being built.
            if field not in parameters and field in vars(cls) and self._take(FIELD, name):
                setattr(cls, field, _like(getattr(cls, field), self._values[name]))
        if inspect.isfunction(cls.__init__):
            apply_for_good(cls, "__init__", partial(self.build_config, cls.__name__))
            setattr(cls.__init__, _ROUTES_IN_SCRIPT, True)
        return cls

    def build_config(self, class_name: str, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        signature = inspect.signature(original)
        call = signature.bind_partial(*args, **kwargs)
        later = {}
        for field, name in self._fields_of(class_name).items():
            if field not in signature.parameters:
                later[field] = name
            elif self._take(FIELD, name):
                call.arguments[field] = _like(call.arguments.get(field), self._values[name])
        original(*call.args, **call.kwargs)
        for field, name in later.items():  # such as those that GenerationConfig takes through **kwargs
            if hasattr(args[0], field) and self._take(FIELD, name):
                setattr(args[0], field, self._values[name])


def _like(own: object, value: Value) -> object:
    """A file has no tuples, and a distribution may draw a whole number as a float."""
    if isinstance(own, tuple) and isinstance(value, list):
        return tuple(value)
    return int(value) if type(own) is int and isinstance(value, float) and value.is_integer() and value > 1 else value
