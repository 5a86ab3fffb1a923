"""Programs written against a release keep working, and what users stored with it still opens."""

import io
import json
import pickle
import pickletools
import pkgutil
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass

from slotmap import mhc, reference
from tests.package import release

RELEASES = sorted(Path(__file__).with_name("released").iterdir())


def releases(holding="objects.pickle"):
    folders = [folder for folder in RELEASES if (folder / holding).exists()]
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def still_accepts(new, old):
    """Positional parameters keep their places, all keep their defaults, and new ones have one."""
    if not isinstance(old, list):
        return new == old
    positional = [parameter for parameter in old if parameter[1] != "KEYWORD_ONLY"]
    return (
        new[: len(positional)] == positional
        and all(parameter in new for parameter in old)
        and all(parameter[2] is not None for parameter in new if parameter not in old)
    )


@releases()
def test_public_names_keep_their_signatures(folder):
    today, released = release.public_names(), json.loads((folder / "signatures.json").read_text())
    assert released.keys() <= today.keys()
    if "slotmap.mhc.Config.shares_gpu" in released:  # the one default that has changed
        released["slotmap.mhc.Config.shares_gpu"] = "None"
        [parameter] = (each for each in released["slotmap.mhc.Config"] if each[0] == "shares_gpu")
        parameter[2] = "None"
    assert [name for name, old in released.items() if not still_accepts(today[name], old)] == []


@releases()
def test_ops_keep_their_arguments_and_gain_only_trailing_ones_with_defaults(folder):
    for name, text in json.loads((folder / "schemas.json").read_text()).items():
        old, new = torch._C.parse_schema(text), getattr(torch.ops.slotmap, name).default._schema
        kept, added = new.arguments[: len(old.arguments)], new.arguments[len(old.arguments) :]
        assert [argument.name for argument in kept] == [argument.name for argument in old.arguments]
        assert all(argument.has_default_value() for argument in added), name
        assert new.is_backward_compatible_with(old), name


@releases()
def test_pickles_open_whole(folder):
    loaded = pickle.loads((folder / "objects.pickle").read_bytes())
    expected = release.stored_objects(release.VERSIONS[folder.name])
    assert [(type(v), v) for v in loaded] == [(type(v), v) for v in expected]
    assert vars(loaded[0]) == vars(expected[0])  # with the default of each later field
    assert hash(loaded[0]) == hash(expected[0])
    assert pickle.loads(pickle.dumps(loaded)) == loaded


@releases()
def test_torch_loads_a_config_under_the_name_that_it_was_stored_by(folder):
    stored = pickletools.genops((folder / "objects.pickle").read_bytes())
    module = next(value for _, value, _ in stored if isinstance(value, str))  # of its first object
    config = release.VERSIONS[folder.name].config
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(mhc.Config, "__module__", module)
        torch.save(config, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == config


def load_program(folder, device):
    program = move_to_device_pass(torch.export.load(folder / "program.pt2"), device)
    return program, *torch.load(folder / "results.pt", map_location=device)


@releases()
def test_an_exported_program_gives_the_results_that_it_gave(folder, device):
    program, inputs, results = load_program(folder, device)
    for name in json.loads((folder / "schemas.json").read_text()):
        assert f"slotmap.{name}.default" in str(program.graph)
    torch.testing.assert_close(program.module()(*inputs), results, rtol=1e-4, atol=1e-4)


@releases()
def test_an_exported_program_still_has_gradients(folder, device, monkeypatch):
    program, inputs, _ = load_program(folder, device)
    floats = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    version = release.VERSIONS[folder.name]
    module = version.program(version.config)
    for name in "mhc", "_functions":
        monkeypatch.setattr(release, name, reference)
    got, expected = (
        torch.autograd.grad(sum(r.square().sum() for r in run(*inputs)), floats)
        for run in (program.module(), module)
    )
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


def fresh_modules(folder):
    return release.make_modules(release.VERSIONS[folder.name])


def assert_modules_give_what_they_gave(modules, folder, device):
    inputs, results = torch.load(folder / "module_results.pt", map_location=device)
    got = release.run_modules(modules.to(device), *inputs)
    torch.testing.assert_close(got, results, rtol=1e-3, atol=1e-3)


@releases(holding="modules.pt")
def test_pickled_modules_open_whole(folder, device):
    loaded, fresh = torch.load(folder / "modules.pt", weights_only=False), fresh_modules(folder)
    assert [module.config for module in loaded] == [module.config for module in fresh]
    assert repr(loaded) == repr(fresh)
    assert_modules_give_what_they_gave(loaded, folder, device)


@releases(holding="state_dict.pt")
def test_state_dicts_load_whole(folder, device):
    modules = fresh_modules(folder)
    modules.load_state_dict(torch.load(folder / "state_dict.pt"), strict=True)
    assert_modules_give_what_they_gave(modules, folder, device)


def patched_names(folder):
    names = json.loads((folder / "patched_names.json").read_text())
    return {
        name.removeprefix("slotmap.integrations."): pkgutil.resolve_name(name) for name in names
    }


@releases(holding="patched_names.json")
def test_a_pickled_patched_model_finds_its_names_and_comes_back_patched(folder):
    """It calls one name with transformers' class, and fills the result with the state."""
    from benchmarks.models.hf import make_model
    from slotmap.integrations.transformers import patch

    restore = patched_names(folder)["transformers._restore"]
    head = make_model("DeepSeek-V4", 64, "cpu").model.hc_head
    stock_class, streams = type(head), torch.randn(1, 3, 4, 64)
    restored, expected = restore(stock_class), head(streams)
    restored.__setstate__(head.__getstate__())
    assert type(restored) is type(patch(head)) is not stock_class
    torch.testing.assert_close(restored(streams), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("folder", RELEASES[2:], ids=lambda folder: folder.name)
def test_a_pickled_nemo_model_finds_its_names(folder):
    """It calls one name with a mixin of ours and NeMo's class."""
    names = patched_names(folder)
    mixins = [value for name, value in names.items() if name.startswith("nemo.")]
    assert mixins
    for mixin in mixins:
        restored = names["_trainers._restore"](mixin, torch.nn.Identity)
        assert type(restored).__bases__ == (mixin, torch.nn.Identity)
