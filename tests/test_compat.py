"""`compat.install()` and upstream's spelling of Muon. tests/formers has what needs PaddleFormers."""

import importlib
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import paddle
import pytest
from helpers import assert_same, noticed, parameter, randn, step, values
from paddle import nn
from paddle.distributed import fleet
from reference import MuonReference, positions, relative_error

import paddle_muon
from paddle_muon import Muon, MuonParamInfo, compat
from paddle_muon.compat.patching import Patches

SHARDER = "paddle.distributed.fleet.meta_optimizers.muon_sharding_optimizer"
USUAL = ["embed", "bias", "lm_head", "mlp.gate"]


@pytest.fixture
def upstream():
    compat.install()
    yield importlib.import_module("paddle.optimizer.muon")
    compat.uninstall()


def snapshot():
    owners = (paddle.optimizer, fleet.meta_optimizers, fleet.DistributedStrategy, paddle_muon.Muon)
    modules = [sys.modules.get(name) for name in ("paddle.optimizer.muon", SHARDER)]
    return [dict(vars(owner)) for owner in owners], modules, list(sys.meta_path)


def test_install_provides_upstreams_import_paths(upstream):
    from paddle.distributed.fleet.meta_optimizers.muon_sharding_optimizer import MuonShardingOptimizer
    from paddle.optimizer import Muon

    assert Muon is upstream.Muon and issubclass(Muon, paddle_muon.Muon)
    assert upstream.MuonParamInfo is paddle_muon.MuonParamInfo
    assert MuonShardingOptimizer is paddle_muon.MuonShardingOptimizer


def test_one_uninstall_undoes_any_number_of_installs():
    before = snapshot()
    compat.install()
    once = snapshot()
    compat.install()
    assert snapshot() == once != before
    compat.uninstall()
    assert snapshot() == before
    compat.uninstall()
    assert snapshot() == before


def test_paddles_own_muon_is_replaced_and_given_back(monkeypatch):
    theirs = ModuleType("paddle.optimizer.muon")
    theirs.Muon = type("Muon", (), {})
    monkeypatch.setitem(sys.modules, theirs.__name__, theirs)
    monkeypatch.setattr(paddle.optimizer, "muon", theirs, raising=False)
    monkeypatch.setattr(paddle.optimizer, "Muon", theirs.Muon, raising=False)
    before = snapshot()
    compat.install()
    found = [paddle.optimizer.Muon, paddle.optimizer.muon.Muon, importlib.import_module(theirs.__name__).Muon]
    compat.uninstall()
    assert all(issubclass(each, paddle_muon.Muon) for each in found)
    assert snapshot() == before


def test_a_strategy_takes_use_muon_sharding_and_starts_without_it(upstream):
    strategy = fleet.DistributedStrategy()
    strategy.use_muon_sharding = True
    assert (strategy.use_muon_sharding, fleet.DistributedStrategy().use_muon_sharding) == (True, False)


@pytest.mark.parametrize("imported_first", [False, True])
def test_a_module_is_patched_whenever_it_is_imported(tmp_path, monkeypatch, imported_first):
    name = f"latecomer_{imported_first}"
    (tmp_path / f"{name}.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    if imported_first:
        importlib.import_module(name)
    with Patches() as patches:
        patches.when_imported(name, lambda module: patches.set(module, "value", module.value + 1))
        assert (name in sys.modules) == imported_first
        assert importlib.import_module(name).value == 2
    assert sys.modules.pop(name).value == 1


def changes(build):
    params = [parameter(randn(8, 24)), parameter(randn(24))]
    optimizer = build(params)
    for seed in range(3):
        result = step(optimizer, params, [randn(8, 24, seed=seed), 1e-8 * randn(24, seed=seed)])
    return np.concatenate([change.ravel() for change in result])


def ours(rate, params, **options):
    defaults = {"muon_version": 1, "ns_coeff_type": "simple", "adam_epsilon": 1e-9, "muon_exclude_patterns": []}
    return paddle_muon.Muon(rate, params, **defaults | options)


def test_the_defaults_are_upstreams(upstream):
    got = changes(lambda params: upstream.Muon(parameters=params, muon_exclude_patterns=[]))
    np.testing.assert_array_equal(got, changes(lambda params: ours(0.02, params)))


def test_by_default_heads_are_split_the_ffn_is_not_and_there_are_no_master_weights(upstream):
    def run(build, **options):
        qkv, ffn = parameter(randn(8, 24), "bfloat16"), parameter(randn(8, 16), "bfloat16")
        layouts = {qkv.name: upstream.QKVInfo(4, 1, 4), ffn.name: upstream.MuonParamInfo(intermediate_size=8)}
        optimizer = build(1.0, [qkv, ffn], muon_param_info_map=layouts, **options)
        return np.hstack(step(optimizer, [qkv, ffn], [randn(8, 24, seed=1), randn(8, 16, seed=1)])), optimizer

    got, optimizer = run(upstream.Muon)
    want, _ = run(ours, muon_qkv_update_mode="per_head", muon_ffn_split=False, multi_precision=False)
    np.testing.assert_array_equal(got, want)
    assert not [key for key in optimizer.state_dict() if key.endswith(".w_0")]


def test_positional_arguments_are_in_upstreams_order(upstream):
    got = changes(lambda params: upstream.Muon(0.1, params, 0.5, 0.6, 0.7, 0.2, 3, "quintic", muon_exclude_patterns=[]))
    named = {"momentum": 0.5, "adam_beta1": 0.6, "adam_beta2": 0.7, "weight_decay": 0.2, "ns_steps": 3}
    np.testing.assert_array_equal(got, changes(lambda params: ours(0.1, params, ns_coeff_type="quintic", **named)))


@pytest.mark.parametrize(("alias", "value"), [("beta1", 0.0), ("beta2", 0.5), ("epsilon", 1e-6)])
def test_adamws_spellings_are_taken_but_not_beside_the_others(upstream, alias, value):
    got = changes(lambda params: upstream.Muon(0.1, params, muon_exclude_patterns=[], **{alias: value}))
    np.testing.assert_array_equal(got, changes(lambda params: ours(0.1, params, **{f"adam_{alias}": value})))
    with pytest.raises(TypeError, match="one setting"):
        upstream.Muon(0.1, [parameter(randn(4, 4))], **{alias: value, f"adam_{alias}": 0.25})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"momentun": 0.9}, "momentun"),
        ({"muon_exclude_patterns": "embed"}, "list of substrings"),
        ({"muon_exclude_patterns": [""]}, "list of substrings"),
    ],
)
def test_bad_keywords_are_refused(upstream, options, message):
    with pytest.raises(TypeError, match=message):
        upstream.Muon(0.1, [parameter(randn(4, 4))], **options)


@pytest.mark.parametrize(
    ("name", "shape", "use_muon"),
    [
        ("layers.0.mlp.gate_proj.weight", [8, 8], True),
        ("layers.0.mlp.gate_up_proj.weight", [8, 8], True),
        ("layers.0.mlp.experts.down_proj", [2, 8, 8], True),
        ("layers.0.mlp.gate.weight", [8, 8], False),
        ("layers.0.mlp.gate_weight", [8, 8], False),
        ("layers.0.mlp.router.weight", [8, 8], False),
        ("layers.0.mlp.experts.down_proj_bias", [2, 8], False),
        ("embedding_0.w_0", [8, 8], False),
        ("norm.weight", [8], False),
    ],
)
def test_the_usual_exclusions_mean_what_they_intend(upstream, name, shape, use_muon):
    assert upstream._default_should_use_muon(name, shape, USUAL) is use_muon


def test_patterns_are_substrings_and_only_the_users_own_warn_when_unmatched(upstream):
    mlp = nn.LayerDict({name: nn.Linear(8, 8, bias_attr=False) for name in ("gate_proj", "up(2)", "down_proj")})
    model = nn.LayerDict({"mlp": mlp})
    with noticed("") as caught:
        patterns = [*USUAL, "up(2)", "down.proj"]
        optimizer = upstream.Muon(parameters=iter(model.parameters()), model=model, muon_exclude_patterns=patterns)
    assert [spec.choice.rule for spec in optimizer.muon_state.specs] == ["muon", "adamw", "muon"]
    assert [message.split()[1] for message in caught] == ["'down.proj'"]


def test_a_model_that_paddlefleet_builds_is_known_by_its_saved_config():
    experts = nn.Layer()
    experts.weight1 = experts.create_parameter([3, 8, 12])
    model = nn.LayerDict({"qkv_proj": nn.Linear(8, 32, bias_attr=False), "grouped_gemm_experts": experts})
    model.config = SimpleNamespace(num_attention_heads=4)
    model.config_to_save = SimpleNamespace(model_type="qwen3_moe", num_attention_heads=4, num_key_value_heads=2)
    blocks = [dict(spec.layout.unit_blocks()) for spec in paddle_muon.Muon(model=model).muon_state.specs]
    assert blocks == [{(8, 16): 1, (8, 8): 2}, {(8, 6): 2}]


def test_the_mixin_refuses_to_be_listed_after_the_trainer():
    class Trainer:
        def create_optimizer(self):
            raise NotImplementedError

    with pytest.raises(TypeError, match="List the mixin first"):
        type("Backwards", (Trainer, compat.MuonTrainerMixin), {})


def test_newer_upstream_keywords_that_pick_a_kernel_or_repeat_a_setting_change_nothing(upstream):
    kernels = {"ns_per_matrix": True, "use_symmetric_gemm": True, "symmetric_gemm_min_short_edge": 8}
    kernels |= {"symmetric_gemm_min_step_flops": 1e3, "muon_max_group_bytes": 0, "muon_epsilon": 1e-9, "beta1": 0.8}
    changes = []
    for options in ({}, kernels | {"muon_param_info_map": {"weight": MuonParamInfo(keep_whole=True)}}):
        paddle.seed(0)
        layer = nn.Linear(6, 4)
        optimizer = upstream.Muon(model=layer, adam_beta1=0.8, **options)
        changes.append(dict(enumerate(step(optimizer, layer.parameters(), [randn(6, 4), randn(4)]))))
    assert_same(*changes)


def test_newer_upstream_keywords_that_would_change_the_update_are_refused_by_name(upstream):
    with pytest.raises(NotImplementedError, match="muon_epsilon"):
        upstream.Muon(model=nn.Linear(2, 2), muon_epsilon=1e-3)
    with pytest.raises(ValueError, match="keep_whole=False"):
        MuonParamInfo(keep_whole=False)


def test_upstreams_exclusions_ignore_case(upstream):
    model = nn.Sequential(("Stem", nn.Linear(4, 4)), ("body", nn.Linear(4, 4)))
    specs = upstream.Muon(model=model, muon_exclude_patterns=["sTEM"]).muon_state.specs
    assert [spec.name for spec in specs if spec.is_muon] == ["body.weight"]
    assert not upstream._default_should_use_muon("Stem.weight", [4, 4], ["sTEM"])


@pytest.mark.parametrize("shape", [(6, 10), (3, 6, 10)])
def test_hyperball_keeps_each_of_a_callbacks_slices_and_experts_on_its_own_sphere(backend, shape):
    def parts(matrix, ortho_fn):
        return paddle.concat([ortho_fn(part) for part in paddle.split(matrix, [4, 6], -1)], -1)

    param, grid = parameter(randn(*shape)), positions(shape).reshape(-1, 6, 10)
    blocks = [block for expert in grid for block in (expert[:, :4], expert[:, 4:])]
    reference = MuonReference(values(param), blocks, hyperball=True, momentum=0.5)
    declared = {param.name: MuonParamInfo(use_hyperball=True, split_concat_func=parts)}
    optimizer = Muon(0.1, [param], muon_param_info_map=declared, backend=backend, momentum=0.5)
    for seed, sizes in enumerate([[1e-9] * 4 + [1] * 6, [0] * 4 + [1] * 6]):
        grad = randn(*shape, seed=seed + 1) * np.float32(sizes)
        assert relative_error(step(optimizer, [param], [grad])[0], reference.step(grad, 0.1)) < 1e-4
