"""Edits an engine's published source, and checks what a plugin has swapped in it."""

import importlib
import operator
import os
import shutil

from slotmap.integrations._patching import Around, Class


def copy_with_edit(published, destination, edited, old, new):
    """Makes the imported package's source a copy, of links, with one module changed."""
    file = published.path(edited)
    source = file.read_text()
    assert old in source
    shutil.copytree(published.folder, destination, copy_function=os.symlink, dirs_exist_ok=True)
    (copy := destination / file.relative_to(published.folder)).unlink()
    copy.write_text(source.replace(old, new))
    importlib.import_module(published.package).__path__ = [str(destination)]


def assert_swapped(targets):
    for module, rows in targets.items():
        for name, row in rows.items():
            live = operator.attrgetter(name)(importlib.import_module(module))
            if isinstance(row, Around):
                assert row in [cell.cell_contents for cell in live.__closure__], name
            else:
                assert live is (row.replacement if isinstance(row, Class) else row), name
