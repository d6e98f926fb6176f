"""Whether a function can hand a value on in any other way than by returning it, as far as its bytecode shows."""

import dis
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType

_LIBRARIES = ("math", "numpy", "optuna", "random", "torch", "transformers")
_CONSTANTS = (str, bytes, int, float, bool, tuple, frozenset, range, type(None))
_CHANGING_CALLS = {"append", "update", "extend", "add", "insert", "setdefault"}
_ALWAYS_PASS_ON = {"setattr", "set_user_attr", "open", "globals", "environ"}


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of each function and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def may_pass_on(function: Callable[..., object]) -> bool:
    """Return False only if it, and the functions that it names, change nothing outside themselves."""
    pending: list[object] = [function]
    seen: set[int] = set()
    names_a_container = changes_a_container = False
    while pending:
        each = pending.pop()
        if id(each) in seen or _is_inert(each):
            continue
        seen.add(id(each))
        if type(each) in (list, dict, set):
            names_a_container = True
            pending += each.values() if isinstance(each, dict) else each  # type: ignore[arg-type]
        elif isinstance(each, FunctionType) and not _stores_outside(each):
            changes_a_container |= _changes_a_container(each)
            pending += _named_by(each)
        else:
            return True
    return names_a_container and changes_a_container


def _is_inert(value: object) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    is_definition = isinstance(value, ModuleType | type) or inspect.isroutine(value)
    return isinstance(value, _CONSTANTS) or (is_definition and str(home).partition(".")[0] in _LIBRARIES)


def instructions(function: FunctionType) -> list[dis.Instruction]:
    return [step for code in codes_in(function.__code__) for step in dis.get_instructions(code)]


def _stores_outside(function: FunctionType) -> bool:
    for step in instructions(function):
        is_nonlocal = step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars
        if is_nonlocal or step.opname in ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME"):
            return True
    return any(_ALWAYS_PASS_ON.intersection(code.co_names) for code in codes_in(function.__code__))


def _changes_a_container(function: FunctionType) -> bool:
    is_stored = any(step.opname == "STORE_SUBSCR" or step.argrepr in ("|=", "+=") for step in instructions(function))
    return is_stored or any(_CHANGING_CALLS.intersection(code.co_names) for code in codes_in(function.__code__))


def _named_by(function: FunctionType) -> list[object]:
    used = {step.argval for step in instructions(function) if step.opname == "LOAD_GLOBAL"}
    named = [value for name, value in function.__globals__.items() if name in used]
    named += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        try:
            named.append(cell.cell_contents)
        except ValueError:  # the variable has no value yet
            continue
    return named
