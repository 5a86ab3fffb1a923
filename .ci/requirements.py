"""Prints lists of requirements from pyproject.toml, for pip to install without building slotmap.

python .ci/requirements.py build-system.requires project.dependencies
"""

import functools
import operator
import sys
from pathlib import Path

import tomli

settings = tomli.loads(Path("pyproject.toml").read_text())
for key in sys.argv[1:]:
    requirements = functools.reduce(operator.getitem, key.split("."), settings)
    print(*(line for line in requirements if not line.startswith("slotmap[")), sep="\n")
