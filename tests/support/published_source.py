"""Runs an engine's published code without installing it: the rest of the engine becomes stubs."""

import contextlib
import importlib.machinery
import importlib.util
import operator
import os
import runpy
import shutil
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from slotmap.integrations._patching import Around, Class

_STUBBED_DEPENDENCIES = ("cutlass", "cuda", "tilelang", "transformers")
if not importlib.util.find_spec("triton"):
    _STUBBED_DEPENDENCIES += ("triton",)


class Stub:
    """Serves as any value, decorator, base class, context or annotation, and is false."""

    def __getattr__(self, name):
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        is_decorating = len(args) == 1 and isinstance(args[0], type | types.FunctionType)
        return args[0] if is_decorating else self

    def __mro_entries__(self, bases):
        return (type("Base", (), {"__class_getitem__": classmethod(lambda cls, item: cls)}),)

    def __getitem__(self, item):
        return self

    def __iter__(self):
        return iter(())

    def __bool__(self):
        return False

    def __exit__(self, *error):
        return False

    __or__ = __ror__ = __getitem__
    __enter__ = __call__


@dataclass(frozen=True)
class PublishedSource:
    package: str
    real: frozenset[str]  # the modules that run as published
    real_packages: tuple[str, ...] = ()  # and these, with every module in them
    stubbed_dependencies: tuple[str, ...] = _STUBBED_DEPENDENCIES

    def is_real(self, module):
        return module in self.real or f"{module}.".startswith(
            tuple(f"{package}." for package in self.real_packages)
        )

    @property
    def folder(self):
        """The package's folder in $SLOTMAP_<PACKAGE>_SOURCE, else the installed one."""
        variable = f"SLOTMAP_{self.package.upper()}_SOURCE"
        if root := os.environ.get(variable):
            folder = Path(root, self.package).resolve()
            assert (folder / "__init__.py").is_file(), f"{variable} has no {folder}"
            return folder
        if spec := importlib.util.find_spec(self.package):
            return Path(spec.origin).parent
        pytest.skip(f"needs {self.package}, or its unpacked wheel in {variable}")

    def path(self, module):
        stem = self.folder.joinpath(*module.split(".")[1:])
        return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")

    def copy_with_edit(self, destination, edited, old, new):
        """Makes the imported package's source a copy, of links, with one module changed."""
        file = self.path(edited)
        source = file.read_text()
        assert old in source
        shutil.copytree(self.folder, destination, copy_function=os.symlink, dirs_exist_ok=True)
        (copy := destination / file.relative_to(self.folder)).unlink()
        copy.write_text(source.replace(old, new))
        importlib.import_module(self.package).__path__ = [str(destination)]

    @contextlib.contextmanager
    def imported(self, values=None):
        """Inside, imports start afresh. Leaving also takes a plugin out again.

        `values` gives stubbed modules the names that must do something: module -> name -> value.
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


class _StubFinder:
    def __init__(self, source, values):
        self.source, self.folder, self.values = source, source.folder, values
        self.stubbed = (source.package, *source.stubbed_dependencies)

    def take_modules(self):
        names = [name for name in sys.modules if name.split(".")[0] in self.stubbed]
        return {name: sys.modules.pop(name) for name in names}

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] in self.stubbed and not self.source.is_real(name):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        name = module.__name__

        def get(attribute):
            if self.source.is_real(child := f"{name}.{attribute}") or child in self.values:
                return importlib.import_module(child)
            return getattr(Stub(), attribute)

        vars(module).update(self.values.get(name, {}), __getattr__=get)
        module.__path__ = [str(self.folder.joinpath(*name.split(".")[1:]))]
        if name == self.source.package:
            module.__version__ = runpy.run_path(str(self.folder / "_version.py"))["__version__"]


def assert_swapped(targets):
    for module, rows in targets.items():
        for name, row in rows.items():
            live = operator.attrgetter(name)(importlib.import_module(module))
            if isinstance(row, Around):
                assert row in [cell.cell_contents for cell in live.__closure__], name
            else:
                assert live is (row.replacement if isinstance(row, Class) else row), name
