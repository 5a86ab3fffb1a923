"""What a release commits us to. To record one, give it an entry in `VERSIONS`, and then run, with
its own build, the oldest torch that it supports, transformers and NeMo AutoModel:

python -m tests.package.release tests/package/released/<version>
"""

import importlib
import importlib.util
import inspect
import io
import json
import pickle
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import slotmap
from slotmap import mhc
from slotmap.mhc import _functions

MODULES = (
    "slotmap",
    "slotmap.block_table",
    "slotmap.mhc",
    "slotmap.reference",
    "slotmap.integrations.megatron",
    "slotmap.integrations.nemo",
    "slotmap.integrations.transformers",
    "slotmap.integrations.vllm",
)


def describe(value):
    """A callable's parameters as [name, kind, default], and anything else by what it is."""
    if isinstance(value, property) or inspect.ismodule(value):
        return type(value).__name__
    if not callable(value):
        return repr(value)

    def default(parameter):
        if parameter.default is parameter.empty:
            return None
        return "Config()" if parameter.default == mhc.Config() else repr(parameter.default)

    return [[p.name, p.kind.name, default(p)] for p in inspect.signature(value).parameters.values()]


def torchtitan_overrides():
    """Users' command lines name them. Importing their module would need torchtitan."""
    module = importlib.util.find_spec("slotmap.integrations.torchtitan")
    functions = re.findall(
        r"^@override.*\ndef (\w+)", Path(module.origin).read_text(), re.MULTILINE
    )
    return [f"{module.name}.{name}" for name in functions]


def public_names():
    names = dict.fromkeys(torchtitan_overrides(), "override")
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if value is not slotmap.SlotMappingMode:  # an enum's signature is Python's own
                names[path] = describe(value)
            for member in dir(value) if inspect.isclass(value) else ():
                if not member.startswith("_") and not hasattr(torch.nn.Module, member):
                    names[f"{path}.{member}"] = describe(getattr(value, member))
    return names


def op_schemas():
    """Of the ops that an exported program can name: the private ones serve the backward pass."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("slotmap::")]
    ops = [name.removeprefix("slotmap::") for name in sorted(names) if "::_" not in name]
    return {op: str(getattr(torch.ops.slotmap, op).default._schema) for op in ops}


class EveryOp(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x, residual, fn, scale, base, gain, table, starts, positions):
        weights, options = (fn, scale, base), {"norm_weight": gain, "config": self.config}
        first = mhc.pre(residual, *weights, **options)
        post = x, residual, first.post_mix, first.comb_mix
        narrow = fn[:, : x.shape[-1]], scale, base
        out = positions.new_zeros(5)
        slotmap.compute_slot_mapping(table, starts, positions, 16, out=out)
        return (
            *first,
            *mhc.pre(residual, *narrow, pre_mix="first", projection_input=x),
            mhc.post(*post),
            *mhc.post_pre(*post, *weights, pre_mix=first.pre_mix, stream_mean=True, **options),
            *mhc.coefficients(residual, *weights, config=self.config),
            mhc.collapse(residual, first.pre_mix, **options),
            *mhc.post_collapse(*post, "first")[:2],
            mhc.head(residual, fn[:4], scale[:1], base[:4], **options),
            slotmap.compute_slot_mapping(table, starts, positions, 16),
            out,
        )


class EveryOpAndForm(EveryOp):
    """Adds a model without a comb, and a decode with rows and int32 slots."""

    def forward(self, x, residual, fn, scale, base, gain, table, starts, positions):
        weights = fn[:8], scale[:2], base[:8]
        post_mix = mhc.pre(residual, *weights, config=self.config).post_mix
        rows, out = starts // 2 - 1, positions.new_zeros(3, dtype=torch.int32)
        slotmap.compute_slot_mapping(table, None, positions, 16, out=out, idx_mapping=rows)
        return (
            *super().forward(x, residual, fn, scale, base, gain, table, starts, positions),
            mhc.post(x, residual, post_mix, None),
            *mhc.post_pre(x, residual, post_mix, None, *weights, config=self.config)[:3],
            out,
        )


class EveryOpAndOutput(EveryOpAndForm):
    """Adds `HyperHead`'s op, a narrower layer input, a strided `out` and an FP8 copy.

    What is rounded is a plain copy of an input, so that no device rounds it the other way.
    """

    def forward(self, x, residual, fn, scale, base, gain, *slots):
        first = mhc.pre(residual, fn, scale, base, config=self.config)
        post = x, residual, first.post_mix, first.comb_mix
        flat = residual.detach().flatten(1).unsqueeze(1)
        values, scales = flat.new_empty(3, 32, dtype=torch.float8_e4m3fn), flat.new_empty(3, 1)
        mhc.collapse(flat, "first", fp8_out=(values, scales))
        out = residual.new_zeros(3, 8, 4).mT
        slotmap.mhc.post(*(tensor.detach() for tensor in post), out=out)  # the reference has none
        return (
            *super().forward(x, residual, fn, scale, base, gain, *slots),
            *_functions.post_head(*post, fn[:4], scale[:1], base[:4], config=self.config),
            mhc.collapse(residual, "first", layer_input_dtype=torch.bfloat16),
            values.float(),
            scales,
            out,
        )


class Version(NamedTuple):
    fields: dict  # all that its `Config` had, none at its default
    defaults: dict  # of those fields, where today's differ or may come to
    program: type[EveryOp]
    forms: tuple[dict, ...] = ({}, {}, {})  # of two connections and a head

    @property
    def config(self):
        return mhc.Config(**self.fields)


_FIELDS_1 = dict(
    rms_eps=0.1, pre_eps=0.02, sinkhorn_eps=0.003, post_multiplier=1.5, sinkhorn_iters=2,
    norm_eps=0.4, static_weights=True,
)  # fmt: skip
_FIELDS_2 = dict(shares_gpu=True, rms_eps_outside=True, post_eps=0.05, transpose_comb=True)
_FIELDS_3 = dict(softmax_eps=0.01, comb_min=-1.0, comb_max=1.5, static_inputs=True)
_CARRIED = {"pre_mix": "carried"}
_NO_COMB = _CARRIED | {"comb": False}
VERSIONS = {
    "1": Version(_FIELDS_1, {}, EveryOp),
    "2": Version(_FIELDS_1 | _FIELDS_2, {"shares_gpu": False}, EveryOpAndForm),
    "3": Version(
        _FIELDS_1 | _FIELDS_2 | _FIELDS_3,
        {},
        EveryOpAndOutput,
        (_NO_COMB, _NO_COMB, _CARRIED),
    ),
}


def stored_objects(version):
    """Each field of a result holds its own name."""
    results = (mhc.Coefficients, mhc.Pre, mhc.PostPre, mhc.PostCollapse)
    return [version.config, *slotmap.SlotMappingMode, *(cls(*cls._fields) for cls in results)]


def make_modules(version):
    classes = mhc.HyperConnection, mhc.HyperConnection, mhc.HyperHead
    configs = version.config, mhc.Config(**version.defaults), version.config
    rows = zip(classes, configs, version.forms, strict=True)
    return torch.nn.ModuleList(cls(8, 3, config=config, **form) for cls, config, form in rows)


def run_modules(modules, x, gain):
    """The hidden state, and the gradient of each parameter."""
    *connections, head = modules
    streams = ()
    for connection in connections:
        x, *streams = connection(x, *streams, norm_weight=gain)
        x = x.tanh()
    hidden = head(x, *streams, norm_weight=gain)
    return hidden.detach(), *torch.autograd.grad(hidden.sin().sum(), list(modules.parameters()))


def patched_transformers_models():
    from benchmarks.models.hf import MODELS, make_model
    from slotmap.integrations.transformers import patch

    return [patch(make_model(name, 64, "cpu")) for name in MODELS]


def patched_nemo_models():
    from benchmarks.models.nemo import MODELS, make_model
    from slotmap.integrations.nemo import patch

    return [patch(make_model(name, torch.device("cpu"))) for name in MODELS]


def names_in_pickle(models):
    """Such a pickle opens under one release of its library, so we store what it needs of ours.

    Megatron's and torchtitan's models do not pickle, patched or not.
    """
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps(models))).load()
    return sorted(name for name in names if "slotmap" in name)


def record_modules(folder, version):
    modules = make_modules(version)
    for parameter in modules.parameters():
        torch.nn.init.normal_(parameter)
    inputs = torch.randn(5, 8), torch.randn(8)
    torch.save((inputs, run_modules(modules, *inputs)), folder / "module_results.pt")
    torch.save(modules, folder / "modules.pt")  # after a call, as a user's are
    torch.save(modules.state_dict(), folder / "state_dict.pt")


def record(folder):
    version = VERSIONS[folder.name]
    folder.mkdir(parents=True)
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in public_names().items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "schemas.json").write_text(json.dumps(op_schemas(), indent=0) + "\n")
    (folder / "objects.pickle").write_bytes(pickle.dumps(stored_objects(version)))
    names = names_in_pickle(patched_transformers_models() + patched_nemo_models())
    (folder / "patched_names.json").write_text(json.dumps(names, indent=0) + "\n")

    torch.manual_seed(0)
    floats = map(torch.randn, [(3, 8), (3, 4, 8), (24, 32), 3, 24, 8])
    inputs = (*floats, *map(torch.tensor, ([[7, 2]], [0, 2], [15, 16])))
    module = version.program(version.config)
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the recording machine's paths
    torch.export.save(program, folder / "program.pt2")
    torch.save((inputs, module(*inputs)), folder / "results.pt")
    record_modules(folder, version)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
