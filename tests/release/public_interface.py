"""Lists the public interface. As a script, it writes that of the importable package for a release.

Usage: python tests/release/public_interface.py tests/release/data/interface-COMMIT.json
"""

import enum
import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

import boat_ms

MODULES = [
    "boat_opt",
    "callbacks",
    "constraints",
    "datasets",
    "diagnostics",
    "distributed",
    "errors",
    "linalg",
    "methods",
    "operation_registry",
    "plots",
    "recipes",
    "tasks",
    "utils",
    "utils.op_utils",
]


def signature(function):
    """[name, kind, default] for each parameter. A default that is no plain value is "..."."""

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return repr(value) if isinstance(value, int | float | str | tuple | None) else "..."

    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[q.name, q.kind.name, default(q.default)] for q in parameters if q.name[0] != "_"]


def members(cls):
    for base in cls.__mro__:
        if base.__module__.startswith("boat_ms"):
            yield from (name for name in vars(base) if not name.startswith("_"))


def resolve(path):
    module, _, name = path.partition(":")
    value = importlib.import_module(module)
    for part in filter(None, name.split(".")):
        value = getattr(value, part)
    return value


def public_names():
    yield "boat_ms.optimizers.inner:InnerOptimizer"
    yield "boat_ms.optimizers.outer:OuterOptimizer"
    yield from (f"boat_ms.methods:xp.{name}" for name in boat_ms.methods.xp.__all__)
    modules = ["boat_ms", *(f"boat_ms.{name}" for name in MODULES)]
    for name in "fo_ol", "gm_ol", "na_ol":
        package = importlib.import_module(f"boat_ms.{name}")
        inside = [m.name for m in pkgutil.iter_modules(package.__path__) if m.name[0] != "_"]
        modules += [package.__name__, *(f"{package.__name__}.{m}" for m in inside)]
    for module in modules:
        yield from (f"{module}:{name}" for name in resolve(module).__all__)


def interface():
    found, classes = {}, set()
    # Only the optimizers make these, so their constructors are no part of the interface.
    made = boat_ms.methods.Array, boat_ms.methods.Bilevel
    for path in public_names():
        value = resolve(path)
        plain = inspect.isfunction(value) or (
            inspect.isclass(value) and not issubclass(value, enum.Enum) and value not in made
        )
        found[path] = signature(value) if plain else None
        if inspect.isclass(value) and value not in classes:
            classes.add(value)
            for name in members(value):
                member = getattr(value, name, None)
                found[f"{path}.{name}"] = signature(member) if inspect.isroutine(member) else None
    return dict(sorted(found.items()))


if __name__ == "__main__":
    rows = (f"{json.dumps(path)}: {json.dumps(value)}" for path, value in interface().items())
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(rows) + "\n}\n")
