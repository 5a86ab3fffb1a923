"""Importing this loads `slotmap._C`, and says so if it is missing or was built from other files."""

import importlib
import importlib.util
import sys
import warnings

from slotmap import _fingerprints

_REBUILD = "run `pip install .` in the clone, with `--editable` if that is how it was installed"


def _load() -> None:
    if importlib.util.find_spec("slotmap._C") is None:
        python = "{}.{}".format(*sys.version_info)
        raise ImportError(f"slotmap's extension is not built for Python {python}: {_REBUILD}")
    importlib.import_module("torch")  # here, so that its own failure is not reported as ours
    extension = importlib.import_module("slotmap._C")
    if not getattr(sys, "_is_gil_enabled", lambda: True)():  # loading the extension turns it on
        raise ImportError("slotmap needs the GIL, which PYTHON_GIL=0 or -X gil=0 has forced off")
    stale = f"slotmap's extension, {extension.__file__}, is stale"
    # The first release has no fingerprints.
    if _fingerprints.interface() not in (None, getattr(extension, "INTERFACE_FINGERPRINT", "")):
        raise ImportError(
            f"{stale}: the Python files are of another version. To mend it, {_REBUILD}"
        )
    if _fingerprints.sources() not in (None, getattr(extension, "SOURCES_FINGERPRINT", "")):
        message = f"{stale}: csrc has changed since it was built. To mend it, {_REBUILD}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


_load()
