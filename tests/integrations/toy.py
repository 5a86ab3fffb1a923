"""A small engine, which the fixture `publish` writes."""

import importlib

KERNELS = '''
from toy import settings
from .constants import UNIT

def _times(x, factor):
    return x * factor * UNIT

def scale(x, factor=2, *, bias=0.0):
    """Scales."""
    settings.note(f"scaling {x!r:>{factor}}")
    return _times(x, factor) + bias

def unrelated():
    return 1

class Layer:
    offset = 10

    def forward(self, x):
        return x + self._offset()

    def _offset(self):
        return self.offset

    def describe(self):
        return "a layer"
'''
FILES = {
    "kernels": KERNELS,
    "constants": "UNIT = 1\nOTHER = 2",
    "settings": "def note(text): return None",
    "model": "from toy.kernels import scale as alias\ndef hc_layer(x): return alias(x)",
}


def negate(x, factor=2, *, bias=0.0):
    return -(x * factor + bias)


ROWS = {"scale": negate}


def scale(x):
    return importlib.import_module("toy.model").hc_layer(x)
