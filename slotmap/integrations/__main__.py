"""`python -m slotmap.integrations ENGINE`: prints what has changed for each part of its plugin.

The output is the release's section for that engine's `digests.ini`. The status is 1 if the plugin
would refuse a part.
"""

import argparse
import importlib.util
import runpy
import sys
from pathlib import Path

from slotmap.integrations._patching import find_mismatches
from slotmap.integrations._source import Source
from slotmap.integrations.sglang._plugin import SGLANG
from slotmap.integrations.vllm._plugin import VLLM

_ENGINES = {engine.package: engine for engine in (VLLM, SGLANG)}


def _main() -> int:
    parser = argparse.ArgumentParser("python -m slotmap.integrations", description=__doc__)
    parser.add_argument("engine", choices=_ENGINES)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="an unpacked wheel; by default the installed engine"
    )
    options = parser.parse_args()
    engine = _ENGINES[options.engine]
    if options.folder:
        folder = options.folder / engine.package
    elif (spec := importlib.util.find_spec(engine.package)) and spec.origin:
        folder = Path(spec.origin).parent
    else:
        parser.error(f"{engine.name} is not installed: name the folder of an unpacked wheel")
    if not (version := folder / "_version.py").is_file():
        parser.error(f"there is no {version}: name the folder of an unpacked wheel")

    source, status = Source(engine.package, folder), 0
    lines = [f"[{runpy.run_path(str(version))['__version__']}]"]
    for name, part in engine.parts.items():
        changes = engine.digests.changes(source, part, in_full=True)
        mismatches = list(find_mismatches(source, part.targets))
        lines += [f"# {name}: {len(changes)} new or changed"]
        lines += [f"# {name} does not fit: {mismatch}" for mismatch in mismatches]
        lines += [f"{definition} = {digest}" for definition, digest in changes.items()]
        status |= bool(changes or mismatches)
    print(*lines, sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(_main())
