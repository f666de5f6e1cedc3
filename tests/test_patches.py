"""The table of Paddle's patched methods."""

import pkgutil
import subprocess
import sys

import paddle
import pytest
from helpers import I4, parameter, step, unit_muon

from paddle_muon._paddle.adapters import patches

ALL = [patch for listed in patches.PATCHES.values() for patch in listed]


@pytest.mark.parametrize("patch", ALL, ids=lambda patch: patch.target)
def test_each_patch_has_a_target_and_a_replacement(patch):
    assert patch.optional or callable(getattr(*patches._locate(patch)))
    assert callable(pkgutil.resolve_name(f"{patches.__package__}.{patch.replacement}"))


def test_a_patch_passes_on_any_arguments_and_is_applied_once(monkeypatch):
    class Compiled:
        def __call__(self, *arguments, **options):
            return arguments, options

    stock = Compiled.__call__
    monkeypatch.setitem(patches.PATCHES, patches.FORWARD_OVERLAP, patches.PATCHES[patches.FORWARD_OVERLAP][:1])
    monkeypatch.setattr(patches, "find", lambda name: Compiled)
    for _ in range(2):
        patches.require(patches.FORWARD_OVERLAP)
    assert Compiled.__call__.__wrapped__ is stock
    assert Compiled()(1, original=2, arguments=3) == ((1,), {"original": 2, "arguments": 3})


def test_a_missing_target_stops_only_the_feature_that_needs_it(monkeypatch):
    monkeypatch.delattr(paddle.amp.AmpScaler, "_unscale")
    weight = parameter(I4)
    optimizer = unit_muon([weight])
    assert step(optimizer, [weight], [I4])[0].any()
    with pytest.raises(NotImplementedError, match=r"has no AmpScaler\._unscale, .* a GradScaler"):
        optimizer._set_auxiliary_var("found_inf", False)


def test_the_import_patches_nothing_and_survives_a_class_that_paddle_has_moved():
    script = f"""
import paddle, pkgutil
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage3
del group_sharded_stage3.GroupShardedStage3
import paddle_muon
from paddle_muon._paddle import names
assert names.find("GroupShardedStage3") is names.Missing
for owner, method in {[patch.target.split(".", 1) for patch in ALL]}:
    assert not hasattr(getattr(names.find(owner), method, None), "wrapped_by_paddle_muon"), method
paddle_muon.Muon(model=paddle.nn.Linear(4, 4)).step()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
