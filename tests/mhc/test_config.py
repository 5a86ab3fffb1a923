"""`Config` as a value that is stored, and the default of `shares_gpu`."""

import contextlib
import dataclasses
import io
import json
import pickle
import struct
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.overrides import BaseTorchFunctionMode

import slotmap
from slotmap import _C, mhc
from slotmap.mhc import _eager
from slotmap.mhc._config import pack
from tests.mhc.calls import CONFIG, make_call
from tests.mhc.cases import make_case
from tests.support.gloo import run_on_two_processes
from tests.support.gpu import has_hopper


def test_a_call_leaves_its_config_as_it_was():
    config = dataclasses.replace(CONFIG)
    before = pickle.dumps(config)
    mhc.pre(**make_call("pre", "cpu")[1] | {"config": config})
    assert json.loads(json.dumps(vars(config))) == dataclasses.asdict(CONFIG)
    assert pickle.dumps(config) == before


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_torch_loads_a_checkpoint_with_a_config_results_and_modules():
    results = mhc.pre(**make_call("pre", "cpu")[1])
    module, x = mhc.HyperConnection(8, config=CONFIG), torch.randn(3, 8)
    loaded = saved_and_loaded({"config": CONFIG, "results": results, "module": module})
    assert loaded["config"] == CONFIG
    assert saved_and_loaded(list(slotmap.SlotMappingMode)) == list(slotmap.SlotMappingMode)
    assert type(loaded["results"]) is mhc.Pre
    torch.testing.assert_close(loaded["results"], results)
    torch.testing.assert_close(loaded["module"](x), module(x))


def test_a_stored_config_is_checked_when_it_loads():
    object.__setattr__(config := mhc.Config(), "sinkhorn_iters", 0)
    with pytest.raises(ValueError, match="sinkhorn_iters must be from 1 to 10000, got 0"):
        saved_and_loaded(config)


def test_a_clamp_must_not_be_empty():
    with pytest.raises(ValueError, match="comb_min must be at most comb_max, -1, got 1"):
        mhc.Config(comb_min=1, comb_max=-1)


def test_the_extension_takes_the_fields_by_name():
    fields = dataclasses.asdict(CONFIG) | {"shares_gpu": False}
    packed = _C.mhc_pack_config(dict(reversed(fields.items())))
    assert packed == pack(CONFIG)
    assert struct.unpack_from("2f", packed) == pytest.approx((CONFIG.rms_eps, CONFIG.pre_eps))
    with pytest.raises(TypeError, match=f"has {len(fields) + 1} fields, and SLOTMAP_MHC_CONFIG"):
        _C.mhc_pack_config(fields | {"dropout": 0.1})
    fields["eps"] = fields.pop("pre_eps")
    with pytest.raises(TypeError, match="lacks the kernels' field pre_eps"):
        _C.mhc_pack_config(fields)


def shares_gpu_in(run):
    """What the extension is told by the one `pre` that `run` calls."""
    native, told = _eager.NATIVE["post_pre"], []

    def forward(arguments, config, *rest):
        told.append(config)
        return native.forward(arguments, config, *rest)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(_eager.NATIVE, "post_pre", SimpleNamespace(forward=forward))
        run()
    [config] = told
    return {pack(mhc.Config(shares_gpu=flag)): flag for flag in (False, True)}[config]


def check_shares_gpu(mesh):
    x = torch.randn(3, 8)
    sharded = fully_shard(mhc.HyperConnection(8), mesh=mesh)
    assert shares_gpu_in(lambda: sharded(x))

    for flag, expected in [(None, True), (False, False), (True, True)]:
        module = mhc.HyperConnection(8, config=mhc.Config(shares_gpu=flag))
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
        exported = torch.export.export(module, (x,)).module()
        for run in (module, compiled, exported):
            assert shares_gpu_in(lambda run=run: run(x)) is expected
            if flag is None:  # each call asks anew
                with pytest.MonkeyPatch.context() as monkeypatch:
                    monkeypatch.setattr(dist, "get_world_size", lambda: 1)
                    assert not shares_gpu_in(lambda run=run: run(x))


def test_the_gpu_is_shared_by_default_among_several_ranks_and_not_alone():
    assert not shares_gpu_in(lambda: mhc.HyperConnection(8)(torch.randn(3, 8)))
    run_on_two_processes(check_shares_gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("route", [contextlib.nullcontext, BaseTorchFunctionMode])
def test_several_ranks_keep_a_wide_call_off_sm90_fused(route, monkeypatch):
    def plan(**fields):
        with route():
            case.post_pre(config=mhc.Config(**fields))
        return _C.mhc_last_plan()

    case, alone = make_case(700, 4160), "sm90_fused" if has_hopper() else "splitk"
    assert plan() == alone
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    assert (plan(), plan(shares_gpu=False)) == ("splitk", alone)
