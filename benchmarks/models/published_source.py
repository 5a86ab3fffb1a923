"""Runs an engine's published code without installing it: the rest of the engine becomes stubs."""

import contextlib
import importlib.util
import os
import runpy
import sys
import types
import unittest
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import torch

_STUBBED_DEPENDENCIES: tuple[str, ...] = ("cutlass", "cuda", "tilelang", "transformers")
if not importlib.util.find_spec("triton"):
    _STUBBED_DEPENDENCIES += ("triton",)

Values = Mapping[str, Mapping[str, Any]]  # module -> name -> value


class SourceMissing(unittest.SkipTest):
    """A test that meets this is skipped."""


class Stub:
    """Serves as any value, decorator, base class, context or annotation, and is false."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_decorating = len(args) == 1 and isinstance(args[0], type | types.FunctionType)
        return args[0] if is_decorating else self

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type("Base", (), {"__class_getitem__": classmethod(lambda cls, item: cls)}),)

    def __getitem__(self, item: object) -> Any:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __bool__(self) -> bool:
        return False

    def __exit__(self, *error: object) -> None:
        pass

    __or__ = __ror__ = __getitem__
    __enter__ = __call__


@dataclass(frozen=True)
class PublishedSource:
    package: str
    real: frozenset[str]  # the modules that run as published
    real_packages: tuple[str, ...] = ()  # and these, with every module in them
    stubbed_dependencies: tuple[str, ...] = _STUBBED_DEPENDENCIES

    def is_real(self, module: str) -> bool:
        return module in self.real or f"{module}.".startswith(
            tuple(f"{package}." for package in self.real_packages)
        )

    @property
    def folder(self) -> Path:
        """The package's folder in $SLOTMAP_<PACKAGE>_SOURCE, else the installed one."""
        variable = f"SLOTMAP_{self.package.upper()}_SOURCE"
        if root := os.environ.get(variable):
            folder = Path(root, self.package).resolve()
            assert (folder / "__init__.py").is_file(), f"{variable} has no {folder}"
            return folder
        if (spec := importlib.util.find_spec(self.package)) and spec.origin:
            return Path(spec.origin).parent
        raise SourceMissing(f"needs {self.package}, or its unpacked wheel in {variable}")

    def path(self, module: str) -> Path:
        stem = self.folder.joinpath(*module.split(".")[1:])
        return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")

    @contextlib.contextmanager
    def imported(self, values: Values | None = None) -> Iterator[None]:
        """Inside, imports start afresh. Leaving also takes a plugin out again.

        `values` gives stubbed modules the names that must do something.
        """
        finder = _StubFinder(self, values or {})
        torch.compile(lambda: None)  # loads the compiler before it could take a stub for Triton
        finders, modules = sys.meta_path[:], finder.take_modules()
        sys.meta_path.insert(0, finder)
        try:
            yield
        finally:
            finder.take_modules()
            sys.modules.update(modules)
            sys.meta_path[:] = finders


class _StubFinder(Loader):
    def __init__(self, source: PublishedSource, values: Values) -> None:
        self.source, self.folder, self.values = source, source.folder, values
        self.stubbed = (source.package, *source.stubbed_dependencies)

    def take_modules(self) -> dict[str, types.ModuleType]:
        names = [name for name in sys.modules if name.split(".")[0] in self.stubbed]
        return {name: sys.modules.pop(name) for name in names}

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.split(".")[0] in self.stubbed and not self.source.is_real(name):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: Any) -> None:
        name = module.__name__

        def get(attribute: str) -> Any:
            if self.source.is_real(child := f"{name}.{attribute}") or child in self.values:
                return importlib.import_module(child)
            return getattr(Stub(), attribute)

        vars(module).update(self.values.get(name, {}), __getattr__=get)
        module.__path__ = [str(self.folder.joinpath(*name.split(".")[1:]))]
        if name == self.source.package:
            module.__version__ = runpy.run_path(str(self.folder / "_version.py"))["__version__"]
