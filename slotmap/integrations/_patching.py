"""Replaces names in another package, and first checks them against its source. Knows no engine.

A table of targets maps module -> name -> row. A name is `function`, `Class`, `Class.method` or
`OBJECT.method`. A row is the function that replaces it, an `Around`, a `Class` or a `Used`.
A function that replaces a method may leave out `self`.

Neither step imports a target. That would load every model and its JIT compiler into each process of
each deployment, the API server included.
"""

import ast
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from inspect import Parameter
from types import ModuleType
from typing import Any

from slotmap.integrations._source import Module, Source

Targets = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Around:
    """A replacement that is called with the original, and then with the original's arguments."""

    wrapper: Callable[..., Any]
    needs_known_code: bool = False  # it is safe only around a body that we have tested


@dataclass(frozen=True)
class Used:
    """A name that a replacement relies on: it is checked, and left as it is.

    `parameters` names a function's parameters, or a class's annotated fields, in order.
    """

    parameters: str = ""


@dataclass(frozen=True)
class Class:
    """Replaces a class, whose public methods it must all have but for those named `internal`."""

    replacement: type
    internal: tuple[str, ...] = ()
    # Given their class and a `Verifier`, makes a replacement that compares itself with theirs.
    verified: Callable[..., type] | None = None


@dataclass(frozen=True)
class Derived:
    """A replacement that is made from the original, as the module is loaded."""

    make: Callable[[Any], Any]


def merged(tables: Iterable[Targets]) -> Targets:
    targets: Targets = {}
    for table in tables:
        for module, rows in table.items():
            targets.setdefault(module, {}).update(rows)
    return targets


def select(targets: Targets, keeps: Callable[[Any], bool]) -> Targets:
    kept = {m: {n: row for n, row in rows.items() if keeps(row)} for m, rows in targets.items()}
    return {module: rows for module, rows in kept.items() if rows}


def replaced(targets: Targets) -> Targets:
    """`targets`, less the rows that are only checked."""
    return select(targets, lambda row: not isinstance(row, Used))


def find_mismatches(source: Source, targets: Targets) -> Iterator[str]:
    """Describes each target that is missing, or whose parameters have changed."""
    for path, rows in targets.items():
        if not (module := source.module(path)):
            yield f"{path} is missing"
            continue
        for name, row in rows.items():
            yield from _compare(f"{path}.{name}", _find(module, name), row)


def _find(module: Module, name: str) -> ast.stmt | None:
    """The last definition of `name`; for `OBJECT.method`, that of the object."""
    if statements := module.definitions.get(name):
        last = statements[-1]
        return last if isinstance(last, ast.FunctionDef | ast.ClassDef) else None
    owners = module.definitions.get(name.rpartition(".")[0], [])
    return next((owner for owner in owners if isinstance(owner, ast.Assign)), None)


def _compare(name: str, theirs: ast.stmt | None, row: Any) -> Iterator[str]:
    if theirs is None:
        yield f"{name} is missing"
    elif isinstance(row, Used):
        if (names := _parameter_names(theirs)) != row.parameters.split():
            yield f"{name} takes ({', '.join(names)})"
    elif isinstance(row, Class) != isinstance(theirs, ast.ClassDef):
        yield f"{name} is {'no longer' if isinstance(row, Class) else 'now'} a class"
    elif isinstance(theirs, ast.ClassDef):
        for method in theirs.body:
            if isinstance(method, ast.FunctionDef) and _is_public(method.name, row):
                if ours := getattr(row.replacement, method.name, None):
                    yield from _compare(f"{name}.{method.name}", method, ours)
                else:
                    yield f"{name}.{method.name} is new"
    elif isinstance(theirs, ast.FunctionDef) and not _takes_every_call(row, theirs.args):
        yield f"{name} takes ({ast.unparse(theirs.args)})"


def _parameter_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef):
        return [parameter.arg for parameter in (*node.args.args, *node.args.kwonlyargs)]
    fields = node.body if isinstance(node, ast.ClassDef) else []
    return [ast.unparse(field.target) for field in fields if isinstance(field, ast.AnnAssign)]


def _is_public(method: str, row: Class) -> bool:
    return method == "__init__" or not (method.startswith("_") or method in row.internal)


def _parameters(row: Any) -> list[Parameter]:
    if isinstance(row, Around):
        return _parameters(row.wrapper)[1:]
    return list(inspect.signature(row).parameters.values())


def _takes_every_call(row: Any, theirs: ast.arguments) -> bool:
    """The same positional parameters in order, at least their keyword ones, and their defaults."""
    ours = {parameter.name: parameter for parameter in _parameters(row)}
    kinds = [parameter.kind for parameter in ours.values()]
    if kinds[-2:] == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]:  # it passes the rest on
        return [parameter.arg for parameter in theirs.args[: len(ours) - 2]] == list(ours)[:-2]

    positional = [parameter.arg for parameter in theirs.args]
    defaults: dict[str, ast.expr | None] = dict.fromkeys(positional)
    defaults.update(zip(reversed(positional), reversed(theirs.defaults), strict=False))
    defaults.update(zip((p.arg for p in theirs.kwonlyargs), theirs.kw_defaults, strict=True))
    if positional[:1] == ["self"] and "self" not in ours and not isinstance(row, Around):
        del positional[0], defaults["self"]
    return (
        not (theirs.posonlyargs or theirs.vararg or theirs.kwarg)
        and positional == [p.name for p in ours.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        and all(name in ours and _agree(ours[name], node) for name, node in defaults.items())
        and all(p.name in defaults or p.default is not p.empty for p in ours.values())
    )


def _agree(ours: Parameter, their_default: ast.expr | None) -> bool:
    """Only a literal can be compared without running their module."""
    return their_default is None or ast.unparse(their_default) == repr(ours.default)


class Rebinder:
    """A finder for `sys.meta_path`, whose loader rebinds a module's targets once it has run."""

    def __init__(self, package: str, targets: Targets) -> None:
        self.package = package
        self._targets = replaced(targets)

    def install(self) -> None:
        """Also rebinds in the modules that are loaded: in all of them, or if it raises in none."""
        self.rebind([sys.modules[name] for name in self._targets if name in sys.modules])
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._targets else None
        if spec is not None:
            spec.loader = _Loader(name, str(spec.origin), self)
        return spec

    def rebind(self, modules: list[ModuleType]) -> None:
        changes = [
            change
            for module in modules
            for name, row in self._targets[module.__name__].items()
            for change in self._plan(module, name, row)
        ]
        for owner, attribute, replacement in changes:
            setattr(owner, attribute, replacement)

    def _plan(self, module: ModuleType, name: str, row: Any) -> Iterator[tuple[Any, str, Any]]:
        first, _, method = name.partition(".")
        found = getattr(module, first)
        if method:
            replacement = _make_replacement(row, found, method)
            is_static = isinstance(found, type) and _is_static(row, found, method)
            yield found, method, staticmethod(replacement) if is_static else replacement
            return
        # In the module itself, and in each that has already taken the name with `from ... import`.
        replacement = _make_replacement(row, module, first)
        for loaded_name, loaded in list(sys.modules.items()):
            if loaded_name.partition(".")[0] == self.package and isinstance(loaded, ModuleType):
                keys = [key for key, value in vars(loaded).items() if value is found]
                yield from ((loaded, key, replacement) for key in keys)


def _is_static(row: Any, owner: type, method: str) -> bool:
    if isinstance(row, Around):
        return isinstance(inspect.getattr_static(owner, method), staticmethod)
    return "self" not in inspect.signature(row).parameters


def _make_replacement(row: Any, owner: Any, name: str) -> Any:
    if isinstance(row, Derived):
        return row.make(getattr(owner, name))
    if not isinstance(row, Around):
        return row.replacement if isinstance(row, Class) else row
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return row.wrapper(original, *args, **kwargs)

    return wrapped


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, rebinder: Rebinder) -> None:
        super().__init__(name, path)
        self._rebinder = rebinder

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._rebinder.rebind([module])


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for the warm-up, or other preparation, of a kernel that nothing calls any more."""
