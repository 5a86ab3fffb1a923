"""Reads another package's source without importing it, and digests what its functions reach.

A definition is a function, a method, a constant, or a class less its methods. Its digest covers its
syntax tree and where each of its global names comes from. It is blind to comments, docstrings and
formatting, and equal on every Python.
"""

import ast
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Scope = _Function | ast.ClassDef
_Import = ast.Import | ast.ImportFrom
_UNREAD_FIELDS = ("ctx", "kind", "type_comment")


class _Scan(NamedTuple):
    """What one definition holds."""

    paths: set[tuple[str, ...]]  # `a.b.c` is one path, and its parts are none
    imports: dict[str, set[str]]


class Module:
    """One file's definitions and imports, by their names within it."""

    def __init__(self, name: str, file: Path) -> None:
        self.name = name
        self.definitions: dict[str, list[ast.stmt]] = {}
        self._package = name if file.stem == "__init__" else name.rpartition(".")[0]
        body = ast.parse(file.read_bytes()).body
        self._define(body)
        self._scans: dict[str, _Scan] = {}
        self._imports = self._read_imports(node for top in body for node in _branches(top))

    def code(self, name: str) -> list[ast.AST]:
        """A class's methods are definitions of their own.

        Their names count if it has bases, since a method that goes may uncover an inherited one.
        """
        code: list[ast.AST] = []
        for statement in self.definitions[name]:
            if not isinstance(statement, ast.ClassDef):
                code.append(statement)
                continue
            code += [*statement.decorator_list, *statement.bases, *statement.keywords]
            for member in statement.body:
                if not isinstance(member, _Scope):
                    code.append(member)
                elif statement.bases:
                    code.append(ast.Constant(member.name))
        return code

    def members(self, name: str) -> set[str]:
        """A class's methods, or the members that a method takes from `self`."""
        owner = name.rpartition(".")[0]
        paths = (path for path in self._scan(name).paths if path[0] in ("self", "cls"))
        taken = {f"{owner}.{path[1]}" for path in paths if path[1:]}
        classes = (node for node in self.definitions[name] if isinstance(node, ast.ClassDef))
        methods = {
            f"{name}.{m.name}" for node in classes for m in node.body if isinstance(m, _Scope)
        }
        return methods | (taken & self.definitions.keys())

    def uses(self, name: str) -> set[str]:
        """The global names in a definition, each in full, as far as this file tells."""
        paths, local = self._scan(name)
        uses = set()
        for first, *rest in paths:
            origins = local.get(first) or self.origins(first)
            if first in self.definitions and first not in local:
                origins = origins | {f"{self.name}.{first}"}
            uses |= {".".join([origin, *rest]) for origin in origins}
        return uses

    def origins(self, name: str) -> set[str]:
        """Where the module may import a name from."""
        if name in self._imports or name in self.definitions:
            return self._imports.get(name, set())
        return {star.removesuffix("*") + name for star in self._imports.get("*", ())}

    def _scan(self, name: str) -> _Scan:
        if name not in self._scans:
            paths, imports, pending = set(), [], self.code(name)
            while pending:
                if path := _path(node := pending.pop()):
                    paths.add(path)
                elif isinstance(node, _Import):
                    imports.append(node)
                else:
                    pending += ast.iter_child_nodes(node)
            self._scans[name] = _Scan(paths, self._read_imports(imports))
        return self._scans[name]

    def _define(self, body: Iterable[ast.stmt], prefix: str = "") -> None:
        """A statement belongs to each name that it binds or changes, in any of its branches."""
        for statement in body:
            for name in _bound_names(statement):
                self.definitions.setdefault(prefix + name, []).append(statement)
            if isinstance(statement, ast.ClassDef):
                self._define(statement.body, f"{prefix}{statement.name}.")

    def _read_imports(self, nodes: Iterable[ast.AST]) -> dict[str, set[str]]:
        imports: dict[str, set[str]] = {}
        for node in nodes:
            for alias in node.names if isinstance(node, _Import) else ():
                if isinstance(node, ast.ImportFrom):
                    parent = self._package.rsplit(".", node.level - 1)[0] if node.level else None
                    origin = ".".join(filter(None, (parent, node.module, alias.name)))
                    local = alias.asname or alias.name
                else:
                    origin = alias.name if alias.asname else alias.name.partition(".")[0]
                    local = alias.asname or origin
                imports.setdefault(local, set()).add(origin)
        return imports


class Source:
    """The package in `folder`. Its definitions go by their full dotted names."""

    def __init__(self, package: str, folder: Path) -> None:
        self.package, self._folder = package, folder
        self._modules: dict[str, Module | None] = {}

    def module(self, name: str) -> Module | None:
        if name not in self._modules:
            stem = self._folder.joinpath(*name.split(".")[1:])
            files = filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py")))
            self._modules[name] = next((Module(name, file) for file in files), None)
        return self._modules[name]

    def digests(self, roots: Iterable[str], follows: Callable[[str, str], bool]) -> dict[str, str]:
        """Of `roots`, and of what they reach by each step for which `follows(user, used)` holds."""
        digests, pending = {}, list(roots)
        while pending:
            if (name := pending.pop()) not in digests and (found := self._locate(name)):
                digests[name], reached = self._digest(*found)
                pending += (other for other in reached if follows(name, other))
        return digests

    def callers(self, functions: set[str], keyword: str) -> Iterator[str]:
        """The functions and methods that use any of `functions`, in files that hold `keyword`."""
        words = {name.rpartition(".")[2] for name in functions}
        any_word = re.compile(rf"\b({'|'.join(words)})\b".encode())
        for file in self._folder.rglob("*.py") if words else ():
            text = file.read_bytes()
            if keyword.encode() not in text or not any_word.search(text):
                continue
            parts = file.relative_to(self._folder).with_suffix("").parts
            if module := self.module(".".join((self.package, *parts)).removesuffix(".__init__")):
                for name, statements in module.definitions.items():
                    if isinstance(statements[-1], _Function):
                        named = (u for u in module.uses(name) if u.rpartition(".")[2] in words)
                        if any(functions.intersection(self._resolve(use)) for use in named):
                            yield f"{module.name}.{name}"

    def _split(self, dotted: str) -> tuple[Module, list[str]] | None:
        """The innermost module that `dotted` begins with, and the attributes that follow."""
        parts = dotted.split(".")
        for length in range(len(parts), 0, -1):
            if module := self.module(".".join(parts[:length])):
                return module, parts[length:]
        return None

    def _locate(self, name: str) -> tuple[Module, str] | None:
        if (found := self._split(name)) and (local := ".".join(found[1])) in found[0].definitions:
            return found[0], local
        return None

    def _resolve(self, dotted: str, seen: frozenset[str] = frozenset()) -> Iterator[str]:
        """The definitions that `dotted` may mean, through any imports, or its name abroad."""
        if dotted.partition(".")[0] != self.package:
            yield dotted
        elif dotted not in seen and (found := self._split(dotted)) and found[1]:
            module, (first, *rest) = found
            if first in module.definitions:
                yield f"{module.name}.{first}"
            for origin in module.origins(first):
                yield from self._resolve(".".join([origin, *rest]), seen | {dotted})

    def _digest(self, module: Module, name: str) -> tuple[str, set[str]]:
        """With the definitions that this one reaches: those that it uses, and its class's."""
        uses = {found for use in module.uses(name) for found in self._resolve(use)}
        text = ascii((_canonical(module.code(name)), sorted(uses)))
        members = {f"{module.name}.{member}" for member in module.members(name)}
        return hashlib.sha256(text.encode()).hexdigest()[:12], uses | members


def _branches(statement: ast.AST) -> Iterator[ast.AST]:
    """A statement and those in its branches, but not those in a function or a class."""
    yield statement
    if not isinstance(statement, _Scope):
        for child in ast.iter_child_nodes(statement):
            if not isinstance(child, ast.expr):
                yield from _branches(child)


def _bound_names(statement: ast.stmt) -> set[str]:
    """`TABLE[key] = value` and `TABLE.update(more)` change `TABLE`."""
    names = set()
    for node in _branches(statement):
        targets: list[ast.expr] = []
        if isinstance(node, _Scope):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            targets = node.targets
        elif isinstance(node, ast.AnnAssign | ast.AugAssign):
            targets = [node.target]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            targets = [node.value.func] if isinstance(node.value.func, ast.Attribute) else []
        names.update(n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name))
    return names


def _path(node: ast.AST) -> tuple[str, ...]:
    """`a.b.c` as its three names, and any other expression as none."""
    if isinstance(node, ast.Attribute):
        return (*owner, node.attr) if (owner := _path(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def _canonical(value: object) -> object:
    """Unlike `ast.dump`, leaves out empty fields, which Pythons add and print as they please."""
    if isinstance(value, list):
        return [_canonical(item) for item in value if not _is_inert(item)]
    if isinstance(value, ast.JoinedStr):  # some Pythons pad a format spec with empty strings
        return "f", [_canonical(v) for v in value.values if getattr(v, "value", None) != ""]
    if not isinstance(value, ast.AST):
        return value
    fields = {n: _canonical(v) for n, v in ast.iter_fields(value) if n not in _UNREAD_FIELDS}
    return type(value).__name__, sorted((n, v) for n, v in fields.items() if v not in (None, []))


def _is_inert(node: object) -> bool:
    """A docstring, `pass`, or an import, which counts through the names that it provides."""
    is_literal = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_literal or isinstance(node, ast.Pass | _Import)
