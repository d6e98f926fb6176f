"""Giving values to a script that was not written to take them.

Each name goes by the first route that the script has: a flag of its parser, a Hydra key, `wandb.config`, a key of a
config file, a constant, or a field of its training arguments. `Class.field` reaches a field of any other class. The
routes are found while the script runs, since a value must pass each of them before it can reach the next.
"""

import argparse
import builtins
import dataclasses
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, cast

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.patching import apply_for_good, when_imported
from hf_ddp_ext.runner.script import compat, flags, hooks, hydra_config
from hf_ddp_ext.runner.script.assignments import ROUTES, OwnModules, Rewriter
from hf_ddp_ext.runner.script.config_files import ConfigFiles
from hf_ddp_ext.runner.script.config_text import Key
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.script.source import Source
from hf_ddp_ext.runner.script.wandb_config import WandbConfig

ORDER = ("a flag", "a Hydra key", "wandb.config", "a config file", "a constant", "a field")
FLAG, HYDRA, WANDB, CONFIG, CONSTANT, FIELD = ORDER
COMMAND_LINE = "the command line"
OUTPUT = "output_dir"
_CLASS_FIELD = re.compile(r"([A-Z]\w*)\.(\w+)")
_CONFIG_LIBRARIES = ("transformers", "peft", "trl", "sentence_transformers")
_PLAIN = (bool, int, float, str, type(None))


class Routes(hooks.Listener):
    """One run of a script with these values.

    The names in `withheld` get their values only where the script has none of its own. `output_dir` is given only to a
    script that has a flag for it. With `lists_classes`, `own` also gets the numbers in the script's own classes.
    """

    def __init__(
        self,
        script: Script,
        values: Mapping[str, Value],
        withheld: Collection[str] = (),
        output_dir: str | None = None,
        lists_classes: bool = False,
    ) -> None:
        self._script = script
        self._values = dict(values)
        self._withheld = withheld
        self._output_dir = output_dir
        self._lists_classes = lists_classes
        self.source = Source(script)
        self._config_files = ConfigFiles(self.source, self._for_config_file)
        self._own_classes: set[str] = set()
        self._guessed_flags: set[str] = set()
        self._places: dict[str, dict[str, str]] = {route: {} for route in ORDER}
        self._refusals: dict[tuple[str, str], str] = {}
        """Why a name cannot go by a route. It is raised later, since the script could catch it on the spot."""
        self.taken: dict[str, str] = {}
        """The route of each name that has found one."""
        self.own: dict[str, dict[str, object]] = {route: {} for route in ORDER}
        """By route, all names that the script has shown so far, with its own values."""
        self.left_over: list[str] = []
        """Words of the command line that the last parser did not know."""
        self.wandb = WandbConfig(self._values, withheld, partial(self._take, WANDB), self.own[WANDB])

    def __reduce__(self) -> tuple[object, ...]:
        """Be pickled by name. datasets pickles the classes that a mapped function uses, and they may refer to this."""
        return pkgutil.resolve_name, (f"builtins:{ROUTES}",)

    @property
    def places(self) -> dict[str, str]:
        """Where the user wrote each name in `own`, if that is known. A config file counts before a flag's default."""
        first_routes = {name: route for route in reversed(ORDER) for name in self.own[route]}
        found = {name: self._places[route][name] for name, route in first_routes.items() if name in self._places[route]}
        typed = {name: place for name, place in found.items() if place == COMMAND_LINE}
        return found | self._places[CONFIG] | typed

    def run(self, arguments: Sequence[str], given: Collection[str] = ()) -> None:
        """Run the script. The names in `given` stand among its arguments already."""
        self.taken |= dict.fromkeys(given, FLAG)
        arguments = [*arguments, *self._unseen_flags()]
        hooks.install()
        hooks.listeners.insert(0, self)
        apply_for_good(argparse.ArgumentParser, "parse_known_args", self.parse)
        hydra_config.watch(self._waiting_for_hydra, partial(self._take, HYDRA), self.own[HYDRA], self._withheld)
        self._watch_classes()
        self._config_files.watch()
        setattr(builtins, ROUTES, self)
        rewrite = Rewriter(self._values, self._lists_classes, self.source.place).rewrite
        OwnModules(self.source.trees, rewrite).install()
        self._script.run(arguments, rewrite)

    def refuse_lost_names(self) -> None:
        """Raise SetupError if a value has not reached the script. Call it when the script is about to train."""
        self._config_files.takes_new_files = False  # what it reads from now on may be results
        for name in self._values:
            if name not in self.taken and not (self.wandb.has_run and name in self.source.words()):
                known = [each for names in self.own.values() for each in names]
                raise SetupError(
                    f"{self._script.name} has no flag, Hydra key, wandb.config key, key of a config file, constant or "
                    f"training argument called {name!r}.{nearest(name, known)} For a field of another config, write "
                    "it as LoraConfig.r."
                )
            if refusal := self._refusals.get((self.taken.setdefault(name, WANDB), name)):
                raise SetupError(refusal)

    def surround_train(self, trainer: object, train: hooks.Train) -> Any:
        self.refuse_lost_names()
        return train()

    def _take(self, route: str, name: str) -> bool:
        """Note that a name has this route. Return whether its value should be given there."""
        if name in self._guessed_flags and route in (CONFIG, CONSTANT):  # what is seen counts before a guess
            self._guessed_flags.remove(name)
            del self.taken[name]
        self.taken[name] = min(self.taken.get(name, route), route, key=ORDER.index)
        return self.taken[name] == route and name not in self._withheld

    def _offer(self, route: str, name: str, own: object, place: str) -> object:
        """Note the script's own value of a name, and return the value that it should use there."""
        self.own[route][name] = own if isinstance(own, _PLAIN) else None  # a model must not be kept alive
        self._places[route][name] = place
        return _like(own, self._values[name]) if name in self._values and self._take(route, name) else own

    # Flags.

    def _unseen_flags(self) -> list[str]:
        """Return words for a parser other than argparse: the names that the script's text has, as W&B writes them."""
        if not self.source.parses_flags_unseen:
            return []
        names = [name for name in self._values if name not in self.taken and self.source.may_have_flag(name)]
        self.taken |= dict.fromkeys(names, FLAG)
        self._guessed_flags = set(names)
        return [f"--{name}={flags.as_text(self._values[name])}" for name in names]

    def parse(
        self,
        original: Callable[..., tuple[argparse.Namespace, list[str]]],
        parser: argparse.ArgumentParser,
        args: Sequence[str] | None = None,
        namespace: argparse.Namespace | None = None,
    ) -> tuple[argparse.Namespace, list[str]]:
        """Stand in for `parse_known_args`."""
        words = sys.argv[1:] if args is None else list(args)
        values = self._for_parser(parser, words)
        for listener in hooks.listeners:
            listener.meet_parser(parser, lambda others: flags.parse(original, parser, words, values | dict(others)))
        parsed, self.left_over = flags.parse(original, parser, words, values, namespace)
        declared = self.source.places_of_flags()
        typed = {compat.flags_of(parser).get(word.partition("=")[0]) for word in words}
        for flag, action in compat.flags_of(parser).items():
            if flag.startswith("--") and hasattr(parsed, action.dest):
                self.own[FLAG].setdefault(flag[2:], getattr(parsed, action.dest))
                if place := COMMAND_LINE if action in typed else declared.get(flag):
                    self._places[FLAG].setdefault(flag[2:], place)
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

    # Config files.

    def _for_config_file(self, path: str, keys: Mapping[str, Key]) -> dict[str, Value]:
        """Note the keys of a file that the script is opening, and return the values for it by their dotted paths."""
        self.own[CONFIG] |= {key: each.value for key, each in keys.items()}
        self._places[CONFIG] |= {key: self.source.place(path, each.line) for key, each in keys.items()}
        values = {}
        for name, value in self._values.items():
            known = [name] if name in self.own[CONFIG] else [it for it in self.own[CONFIG] if it.endswith(f".{name}")]
            if not known:
                continue
            # A file may override the flag of the same name, so there the value goes to both.
            is_given = self._take(CONFIG, name) or (name in keys and name not in self._withheld)
            if len(known) > 1:
                choices = " or ".join(f"{key} ({self._places[CONFIG][key]})" for key in known)
                self._refusals[CONFIG, name] = f"{name!r} could be {choices}. Name one by its whole path."
            elif is_given and known[0] in keys:
                values[known[0]] = cast("Value", _like(keys[known[0]].value, value))
        return values

    # What rewritten code calls, with the place of the call.

    def constant(self, name: str, own: object, place: str) -> object:
        return self._offer(CONSTANT, name, own, place)

    def loop_variable(self, name: str, place: str) -> None:
        if self.taken.get(name) == CONSTANT and self._config_files.takes_new_files:  # it has not trained yet
            self._refusals[CONSTANT, name] = (
                f"The loop at {place} gives {name!r} values of its own, so yours would be lost. Take the loop out, or "
                "give its variable another name."
            )

    def class_attribute(self, name: str, own: object, place: str) -> object:
        """Return the value of `name = own` in a class's body. Other than plain values are given later."""
        takes_value = name in self._values and isinstance(own, _PLAIN) and isinstance(self._values[name], _PLAIN)
        is_listed = name not in self._values and _is_number(own)
        return self._offer(FIELD, name, own, place) if takes_value or is_listed else own

    def attribute(self, owner: object, field: str, own: object, place: str) -> object:
        """Return the value of `owner.field = own`, where the owner is a class or one of its objects."""
        cls = owner if isinstance(owner, type) else type(owner)
        names = [f"{each.__name__}.{field}" for each in cls.__mro__]
        if _is_arguments(cls) and field in self.own[FIELD]:
            names.insert(0, field)
        given = [name for name in names if name in self._values]
        is_listed = _is_number(own) and (cls.__name__ in self._own_classes or field in names)
        return self._offer(FIELD, (given or names)[0], own, place) if given or is_listed else own

    def own_class(self, cls: object) -> object:
        """Decorate a class of the script. One that extends a library's class, such as a model, holds no settings."""
        if isinstance(cls, type):  # another decorator may have put something else in its place
            self._own_classes.add(cls.__name__)
            bases = {each.__name__ for each in cls.__mro__[:-1]}
            if self._fields_of(cls.__name__) or dataclasses.is_dataclass(cls) or bases <= self._own_classes:
                self._watch_class(cls)
        return cls

    # Fields.

    def _fields_of(self, class_name: str) -> dict[str, str]:
        """Return, for each field of a class that has a value, the name of that value."""
        return {name.rpartition(".")[2]: name for name in self._values if name.rpartition(".")[0] == class_name}

    def meet_arguments(self, args: Any) -> None:
        """Give training arguments their values before `__post_init__`, so that all that it derives follows."""
        fields = [each.name for each in dataclasses.fields(args) if each.init]
        names = {field: field for field in fields if field in self._values}
        for cls in type(args).__mro__:
            names |= {field: name for field, name in self._fields_of(cls.__name__).items() if field in fields}
        for field in fields:
            self.own[FIELD].setdefault(field, getattr(args, field))
        self._places[FIELD] = self.source.places_in_call(fields) | self._places[FIELD]
        for field, name in names.items():
            if self._take(FIELD, name):
                setattr(args, field, _like(getattr(args, field), self._values[name]))

    def _watch_classes(self) -> None:
        """Look for each class that a name mentions in the libraries that the script imports."""
        imports = self.source.imports()
        for class_name in {match[1] for match in map(_CLASS_FIELD.fullmatch, self._values) if match}:
            homes = [module for module, names in imports.items() if class_name in names]
            for home in dict.fromkeys([*homes, *_CONFIG_LIBRARIES]):
                when_imported(home, partial(self._look_for_class, class_name))

    def _look_for_class(self, name: str, module: ModuleType) -> None:
        cls = getattr(sys.modules[module.__name__], name, None)  # transformers puts a lazy module in its own place
        if isinstance(cls, type) and name not in self._own_classes and not hasattr(cls.__init__, ROUTES):  # type: ignore[misc]
            self._watch_class(cls)

    def _watch_class(self, cls: type[Any]) -> None:
        """Give a class's attributes their values, and watch its constructor."""
        if _is_arguments(cls):
            return
        if fields := self._fields_of(cls.__name__):
            parameters = inspect.signature(cls.__init__).parameters
            for known in [*parameters, *vars(cls)]:
                self.own[FIELD].setdefault(f"{cls.__name__}.{known}", None)
        for field, name in fields.items():
            # A class of plain attributes is often read without being built.
            if field not in parameters and field in vars(cls) and self._take(FIELD, name):
                setattr(cls, field, _like(getattr(cls, field), self._values[name]))
        if inspect.isfunction(cls.__init__):
            apply_for_good(cls, "__init__", partial(self.build_config, cls.__name__))
            setattr(cls.__init__, ROUTES, True)

    def build_config(self, class_name: str, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        """Stand in for a class's `__init__`."""
        signature = inspect.signature(original)
        call = signature.bind_partial(*args, **kwargs)
        fields = self._fields_of(class_name)
        passed = call.arguments | kwargs
        defaults = {field: each.default for field, each in signature.parameters.items()}
        numbers = {field: own for field, own in (defaults | passed).items() if _is_number(own)}
        places = self.source.places_in_call(numbers) if numbers else {}
        for field, own in numbers.items():
            name = f"{class_name}.{field}"
            if field in passed or self.own[FIELD].get(name) is None:  # the class's body has shown a default already
                self.own[FIELD][name] = own
                self._places[FIELD] |= {name: places[field]} if places else {}
        for field, name in fields.items():
            if field in signature.parameters and self._take(FIELD, name):
                call.arguments[field] = _like((defaults | passed)[field], self._values[name])
        original(*call.args, **call.kwargs)
        for field, name in fields.items():  # such as those that GenerationConfig takes through **kwargs
            if field not in signature.parameters and hasattr(args[0], field) and self._take(FIELD, name):
                setattr(args[0], field, _like(getattr(args[0], field), self._values[name]))


def _is_arguments(cls: type) -> bool:
    return any(each.__name__ == "TrainingArguments" for each in cls.__mro__)


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _like(own: object, value: Value) -> object:
    """Give a value the type of the script's own. A file has no tuples, and a whole number may be drawn as a float."""
    if isinstance(own, tuple) and isinstance(value, list):
        return tuple(value)
    return int(value) if type(own) is int and isinstance(value, float) and value.is_integer() and value > 1 else value
