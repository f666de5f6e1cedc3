"""The real Trainer, on one process."""

import functools
import inspect
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
import tiny
from helpers import assert_same, no_notices, noticed
from paddleformers.trainer import Trainer, TrainingArguments
from tiny import HALFWAY, SAVING, HalfModel, make_model, make_trainer, own_loop, scrambled, train, weights_of

from paddle_muon import Blocks, Muon, MuonParamInfo, compat
from paddle_muon.checkpoint.flex import COUNTS
from paddle_muon.compat import MuonTrainerMixin
from paddle_muon.state.manager import find_state


class MuonTrainer(MuonTrainerMixin, Trainer):
    pass


@functools.cache
def by_default():
    model = make_model()
    own_loop(model)
    return weights_of(model)


def rules_of(trainer):
    trainer.create_optimizer_and_scheduler(tiny.STEPS)
    return {spec.name: spec.choice.rule for spec in find_state(trainer.optimizer).parameters.trainable()}


@pytest.mark.parametrize("model_type", tiny.MODEL_TYPES)
def test_the_trainer_updates_and_logs_norms_as_our_own_loop(installed, tmp_path, model_type):
    trainer, twin = train(make_model(model_type), tmp_path), make_model(model_type)
    norms = own_loop(twin)
    assert_same(weights_of(trainer.model), weights_of(twin))
    np.testing.assert_allclose(trainer.logged_norms, norms, rtol=1e-5)


@pytest.mark.parametrize("model_type", ["ernie4_5", "gpt_oss"])
def test_a_resumed_run_ends_bit_for_bit_as_the_unbroken_one(installed, tmp_path, model_type):
    tied = {"tie_word_embeddings": model_type == "ernie4_5"}
    whole = train(make_model(model_type, **tied), tmp_path / "whole", **SAVING)
    resumed = train(scrambled(make_model(model_type, **tied)), tmp_path / "rest", resume=tmp_path / "whole" / HALFWAY)
    assert_same(weights_of(resumed.model), weights_of(whole.model))


def test_bf16_weights_train_on_master_weights_and_resume_bit_for_bit(installed, tmp_path):
    half = {"bf16": True, "amp_master_grad": True}
    whole, twin = train(HalfModel(), tmp_path / "whole", **half, **SAVING), HalfModel()
    resumed = train(scrambled(HalfModel()), tmp_path / "rest", resume=tmp_path / "whole" / HALFWAY, **half)
    own_loop(twin, main_grad=True)
    assert {param.dtype for param in resumed.model.parameters()} == {paddle.bfloat16}
    assert_same(weights_of(whole.model), weights_of(twin))
    assert_same(weights_of(resumed.model), weights_of(twin))


def test_experts_listed_as_flattened_views_resume_bit_for_bit(installed, tmp_path):
    """qwen3_moe and deepseek_v3 list their stacks so."""
    from paddle.distributed.flex_checkpoint.dcp.sharded_weight import build_sharded_state_dict

    def flattening():
        model = make_model("gpt_oss")
        for experts in (layer.mlp.experts for layer in model.model.layers):
            experts.sharded_state_dict = lambda structured_name_prefix="", experts=experts: build_sharded_state_dict(
                {name: p.reshape([-1, p.shape[-1]]) for name, p in experts.state_dict().items()},
                None,
                structured_name_prefix,
            )
        assert len(model.sharded_state_dict()["model.layers.0.mlp.experts.down_proj"].local_shape) == 2
        return model

    whole = train(flattening(), tmp_path / "whole", **SAVING)
    resumed = train(scrambled(flattening()), tmp_path / "rest", resume=tmp_path / "whole" / HALFWAY)
    assert_same(weights_of(resumed.model), weights_of(whole.model))


def test_the_trainer_logs_the_metrics_and_the_summary_once(installed, tmp_path):
    class Sampling(MuonTrainer):
        def muon_options(self):
            return {"metrics_every": 2}

        def log(self, logs, **options):
            logged.append(logs)

    logged = []
    with mock.patch("paddleformers.trainer.trainer.logger.info") as info:
        train(make_model(), tmp_path, Sampling, optim="adamw")
    assert len([call for call in info.call_args_list if "Decoupled weight decay" in str(call)]) == 1
    steps = [logs for logs in logged if "interval_runtime" in logs]  # It logs once more as an epoch ends.
    assert [(logs["step"], logs["skipped_steps"]) for logs in steps] == [(n + 1, 0) for n in range(tiny.STEPS)]
    assert all(logs["step_ms"] > 0 and logs["grad_norm"] == logs["global_norm"] for logs in steps)
    assert [any("update_rms/" in key for key in logs) for logs in steps] == [n % 2 == 1 for n in range(tiny.STEPS)]


@pytest.mark.parametrize("counts_saved", [True, False])
def test_a_momentum_schedule_resumes_bit_for_bit(installed, tmp_path, counts_saved):
    """Release 5f048f8 saved no counts."""

    class Scheduled(MuonTrainer):
        def muon_options(self):
            return {"momentum": lambda step: 0.5 + step / 20}

    real = Muon.sharded_state_dict

    def saved(*arguments):
        return {key: value for key, value in real(*arguments).items() if counts_saved or key != COUNTS}

    with mock.patch.object(Muon, "sharded_state_dict", saved):
        whole = train(make_model(), tmp_path / "whole", Scheduled, optim="adamw", **SAVING)
    resumed = train(scrambled(make_model()), tmp_path / "rest", Scheduled, tmp_path / "whole" / HALFWAY, optim="adamw")
    assert_same(weights_of(resumed.model), weights_of(whole.model))


def test_resuming_with_state_that_was_never_saved_is_refused(installed, tmp_path):
    train(make_model(), tmp_path, **SAVING)
    with pytest.raises(ValueError, match=r"o_proj.weight was saved as Muon"):
        train(make_model(), tmp_path / "rest", resume=tmp_path / HALFWAY, muon_exclude_patterns=["o_proj"])


def test_a_run_saved_under_adamw_goes_on_from_its_step_and_moments(installed, tmp_path):
    """With every weight left to AdamW, it must end as AdamW's own run does."""
    whole = train(make_model(), tmp_path, optim="adamw", **SAVING)
    start = {"resume": tmp_path / HALFWAY}
    same = train(scrambled(make_model()), tmp_path / "same", **start, muon_exclude_patterns=["proj"])
    muon = train(scrambled(make_model()), tmp_path / "muon", **start)
    assert find_state(muon.optimizer).counts.updates == tiny.STEPS
    for name, expected in weights_of(whole.model).items():
        np.testing.assert_allclose(weights_of(same.model)[name], expected, atol=1e-5)
        assert "proj" not in name or not np.allclose(weights_of(muon.model)[name], expected, atol=1e-5)


def test_an_adamw_that_is_handed_over_is_not_taken_for_muon(installed, tmp_path):
    trainer = make_trainer(make_model(), tmp_path / "given")
    trainer.optimizer = paddle.optimizer.AdamW(parameters=trainer.model.parameters())
    with pytest.raises(ValueError, match="gave it a AdamW"):
        trainer.train()


CUSTOM = [[3.0, -3.2, 1.2], [1.875, -1.25, 0.375]]


@pytest.mark.parametrize(
    ("argument", "keyword", "value"),
    [
        ("muon_momentum", "momentum", 0.5),
        ("muon_version", "muon_version", 1),
        ("muon_extra_scale_factor", "muon_extra_scale_factor", 0.5),
        ("muon_exclude_patterns", "muon_exclude_patterns", ["o_proj"]),
        ("muon_qkv_update_mode", "muon_qkv_update_mode", "split_qkv"),
        ("muon_qkv_update_mode", "muon_qkv_update_mode", "fused_qkv"),
        ("muon_ffn_split", "muon_ffn_split", False),
        ("muon_ns_steps", "ns_steps", 3),
        ("muon_ns_coeff_type", "ns_coeff_type", "polar_express"),
        ("muon_ns_coeffs", "ns_coeffs", CUSTOM),
        ("adam_beta1", "adam_beta1", 0.5),
        ("adam_beta2", "adam_beta2", 0.5),
        ("adam_epsilon", "adam_epsilon", 1e-3),
    ],
)
def test_each_training_argument_acts_as_its_keyword(installed, tmp_path, argument, keyword, value):
    got, twin = weights_of(train(make_model(), tmp_path, **{argument: value}).model), make_model()
    own_loop(twin, **{keyword: value})
    assert_same(got, weights_of(twin))
    assert tiny.worst_difference(got, by_default(), weights_of(make_model())) > 0.01


def test_no_muon_training_argument_is_left_untested():
    tested = test_each_training_argument_acts_as_its_keyword.pytestmark[0].args[1]
    offered = {name for name in TrainingArguments.__dataclass_fields__ if name.startswith(("muon_", "ns_"))}
    assert offered == {argument for argument, _, _ in tested if argument.startswith("muon_")}


@no_notices("matches no parameter")
@pytest.mark.parametrize("model_type", [*tiny.MODEL_TYPES, "ernie4_5_moe"])
def test_by_default_every_projection_takes_muon_and_nothing_else_does(installed, tmp_path, model_type):
    rules = rules_of(make_trainer(make_model(model_type), tmp_path))
    projections = {name for name in rules if "_proj" in name and "bias" not in name}
    assert len(projections) >= 8
    assert {name for name, rule in rules.items() if rule == "muon"} == projections


@pytest.mark.parametrize("by_mixin", [False, True])
def test_a_models_own_map_is_honoured(request, tmp_path, by_mixin):
    def build_muon_param_info_map(model, config):
        from paddle.optimizer.muon import MuonParamInfo, _default_should_use_muon

        def halves(matrix, ortho_fn):
            return paddle.concat([ortho_fn(half) for half in matrix.chunk(2, 1)], 1)

        patterns = [*config.muon_configs["muon_exclude_patterns"], "down_proj"]
        return {
            param.name: MuonParamInfo(
                use_muon=_default_should_use_muon(name, param.shape, patterns),
                split_concat_func=halves if "o_proj" in name else None,
            )
            for name, param in model.named_parameters()
        }

    model, twin = make_model(), make_model()
    model.build_muon_param_info_map = build_muon_param_info_map
    if by_mixin:
        train(model, tmp_path, MuonTrainer, optim="adamw")
        assert "paddle.optimizer.muon" not in sys.modules
    else:
        request.getfixturevalue("installed")
        train(model, tmp_path)
    own_loop(twin, muon_exclude_patterns=["down_proj"], muon_param_info_map={"o_proj": Blocks([tiny.WIDTH // 2] * 2)})
    assert tiny.worst_difference(weights_of(model), weights_of(twin), weights_of(make_model())) < 1e-3


def test_muon_options_reach_a_models_own_map_and_add_to_it(installed, tmp_path):
    def build_muon_param_info_map(model, config):
        left_out = ["embed", "lm_head", *config.muon_configs["muon_exclude_patterns"]]
        named = ((name, p) for name, p in model.named_parameters() if p.ndim == 2)
        halves = MuonParamInfo(layout=Blocks([tiny.WIDTH // 2] * 2, axis=0))
        return {p.name: MuonParamInfo(False) if any(x in n for x in left_out) else halves for n, p in named}

    model, steps = make_model(), [[2.0, -1.5, 0.5]] * 7
    model.build_muon_param_info_map = build_muon_param_info_map
    options = {"muon_exclude_patterns": ["down_proj"], "muon_param_info_map": {"o_proj": "MuonParamInfo()"}}
    trainer = make_trainer(model, tmp_path, muon_options=options | {"ns_coeffs": steps}, muon_momentum="9e-1")
    rules, engine = rules_of(trainer), find_state(trainer.optimizer)
    blocks = {
        spec.name.split(".")[-2]: sum(spec.layout.unit_blocks().values()) for spec in engine.specs if spec.is_muon
    }
    assert (blocks["o_proj"], blocks["qkv_proj"]) == (1, 2)
    assert {rule for name, rule in rules.items() if "down_proj" in name} == {"adamw"}
    assert (engine.options.momentum, len(engine.ortho.schedule.steps)) == (0.9, 7)


def test_tensorwise_offload_is_our_offload_and_leaves_paddle_unpatched(installed, tmp_path):
    offload = {"tensorwise_offload_optimizer": True}
    with (
        noticed('offload="host" has nothing to gain on CPU'),
        mock.patch("paddleformers.trainer.trainer.offload") as pin_a_copy,
    ):
        train(make_model(), tmp_path / "whole", **offload, **SAVING)
        resumed = train(scrambled(make_model()), tmp_path / "rest", resume=tmp_path / "whole" / HALFWAY, **offload)
    assert not pin_a_copy.called
    assert resumed.args.tensorwise_offload_optimizer
    assert inspect.isbuiltin(paddle._C_ops.adamw_)
    assert_same(weights_of(resumed.model), by_default())


def test_use_lowprecision_moment_keeps_the_momentum_in_bf16_and_resumes(installed, tmp_path):
    whole = train(make_model(), tmp_path / "whole", use_lowprecision_moment=True, **SAVING)
    resumed = train(
        scrambled(make_model()), tmp_path, resume=tmp_path / "whole" / HALFWAY, use_lowprecision_moment=True
    )
    moments = {x.dtype for key, x in whole.optimizer.state_dict().items() if key.endswith("_proj.weight.moment1_0")}
    assert moments == {paddle.bfloat16}
    assert_same(weights_of(resumed.model), weights_of(whole.model))


def test_lora_factors_take_muon_and_the_frozen_base_stays(installed, tmp_path):
    model = tiny.with_lora(make_model())
    before, trainer = weights_of(model), train(model, tmp_path)
    moved = {name for name, weight in weights_of(model).items() if not np.array_equal(weight, before[name])}
    assert moved == {name for name in before if "lora_" in name} != set()
    assert set(rules_of(trainer).values()) == {"muon"}


def test_adamw_runs_are_the_same_with_and_without_install(request, tmp_path):
    plain = train(make_model(), tmp_path / "plain", optim="adamw", **SAVING)
    request.getfixturevalue("installed")
    patched = train(make_model(), tmp_path / "patched", optim="adamw", **SAVING)
    assert type(patched.optimizer) is paddle.optimizer.AdamW
    assert_same(weights_of(patched.model), weights_of(plain.model))


def test_uninstall_gives_paddleformers_back_its_own_methods(tmp_path):
    from paddleformers.trainer import trainer_utils

    before = [dict(vars(owner)) for owner in (Trainer, TrainingArguments, trainer_utils)]
    compat.install()
    assert trainer_utils.MuonShardingOptimizer is not None
    compat.uninstall()
    assert [dict(vars(owner)) for owner in (Trainer, TrainingArguments, trainer_utils)] == before
    with pytest.raises(AssertionError, match="use_hybrid_parallel"):
        make_trainer(make_model(), tmp_path)


def test_the_mixin_trains_and_resumes_without_install(tmp_path):
    train(make_model(), tmp_path / "whole", MuonTrainer, optim="adamw", **SAVING)
    checkpoint = tmp_path / "whole" / HALFWAY
    resumed = train(scrambled(make_model()), tmp_path / "rest", MuonTrainer, resume=checkpoint, optim="adamw")
    assert not hasattr(paddle.optimizer, "Muon")
    assert_same(weights_of(resumed.model), by_default())


def test_the_mixin_passes_on_keywords_that_the_arguments_lack(tmp_path):
    class NorMuonTrainer(MuonTrainer):
        def muon_options(self):
            return {"normuon_beta": 0.9, "momentum": 0.8}

    trainer, twin = train(make_model(), tmp_path, NorMuonTrainer, optim="adamw"), make_model()
    own_loop(twin, normuon_beta=0.9, momentum=0.8)
    assert_same(weights_of(trainer.model), weights_of(twin))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("save_checkpoint_format", "unified_checkpoint"),
        ("load_checkpoint_format", "sharding_io"),
        ("sharded_model_from_ema", True),
    ],
)
def test_unsupported_arguments_are_refused_by_name(installed, tmp_path, name, value):
    with pytest.raises((ValueError, NotImplementedError), match=name):
        rules_of(make_trainer(make_model(), tmp_path, **{name: value}))


def test_muon_options_reach_the_optimizer_and_need_optim_muon(installed, tmp_path):
    given = {"normuon_beta": "9e-1", "muon_param_info_map": {"o_proj": "Blocks([16, 16])"}, "ns_per_matrix": True}
    trainer, twin = train(make_model(), tmp_path, muon_options=given), make_model()
    own_loop(twin, normuon_beta=0.9, muon_param_info_map={"o_proj": Blocks([16, 16])})
    assert_same(weights_of(trainer.model), weights_of(twin))
    with pytest.raises(ValueError, match='muon_options is set, but optim is "adamw"'):
        train(make_model(), tmp_path, muon_options=given, optim="adamw")
    with pytest.raises(ValueError, match='shard_gradients needs sharding="stage1"'):
        train(make_model(), tmp_path, muon_options={"shard_gradients": True})


def test_the_ernie_pretrain_stage_gets_a_muon_that_sees_the_model_and_keeps_its_own_choices(installed, tmp_path):
    trainer = make_trainer(make_model("ernie4_5_moe"), tmp_path, muon_options={"nesterov": False})
    trainer.__class__ = tiny.ernie_stage().PretrainingTrainer
    vars(trainer.args).update(train_moe_only=True, use_moe=False, moe_gate_lr_ratio=0.1)
    engine = trainer.create_optimizer(0.01).muon_state
    assert all("mlp.experts" in spec.name or "mlp.gate" in spec.name for spec in engine.specs)
    assert {spec.is_muon for spec in engine.specs if "mlp.gate." in spec.name} == {False}
    assert {spec.layout.unit_blocks().total() for spec in engine.specs if "up_gate" in spec.name} == {2}
    assert engine.options.lr_ratio and not engine.options.nesterov


def test_a_layers_own_slices_are_honoured(installed, tmp_path):
    def parts(matrix, ortho_fn, count):
        return paddle.concat([ortho_fn(part) for part in matrix.chunk(count, 1)], 1)

    model, twin = make_model(), make_model()
    for layer in model.model.layers:
        layer.self_attn.muon_slice_specs = lambda configs: {"o_proj.weight": (parts, {"count": 2})}
    model.muon_slice_specs = lambda configs: {"lm_head.weight": (parts, {"count": 2})}  # Exclusions still win.
    train(model, tmp_path)
    own_loop(twin, muon_param_info_map={"o_proj": Blocks([tiny.WIDTH // 2] * 2)})
    assert tiny.worst_difference(weights_of(model), weights_of(twin), weights_of(make_model())) < 1e-3


def test_the_trainer_is_patched_in_its_second_home_too(tmp_path):
    """PaddleFleet is not on PyPI. It has a copy of the Trainer, so PaddleFormers' files stand in under its name."""
    script = """
import sys, types, paddleformers, tiny
from paddle_muon import compat
home = sys.modules["paddlefleet"] = types.ModuleType("paddlefleet")
home.__path__, home.__version__ = paddleformers.__path__, paddleformers.__version__
import paddlefleet.utils.import_utils as imports
imports.is_paddlefleet_available = sys.modules["paddleformers.utils.import_utils"].is_paddlefleet_available = bool
compat.install()
from paddlefleet.trainer.trainer import Trainer
from paddlefleet.trainer.training_args import TrainingArguments
tiny.TrainingArguments = TrainingArguments
print("steps:", tiny.train(tiny.HalfModel().to(dtype="float32"), sys.argv[1], Trainer).optimizer.metrics()["step"])
"""
    options = {"cwd": Path(__file__).parent, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-c", script, tmp_path], **options)
    assert f"steps: {tiny.STEPS}" in result.stdout, result.stderr[-3000:]
