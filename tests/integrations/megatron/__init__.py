"""`make test-megatron` runs these, on the CPU, against the real megatron-core."""

import sys
import typing

import typing_extensions

if sys.version_info < (3, 12):  # Megatron asks for 3.12, and imports this name
    typing.override = typing_extensions.override
