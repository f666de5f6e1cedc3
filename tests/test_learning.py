"""`Muon` learns rules and layouts from the first training pass, and the run is that of a declared one."""

import copy
import cProfile
import functools
import gc
import pstats
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from helpers import assert_same, make_scaler, no_notices, noticed, randn, tensors_of, values
from inference_models import TOKENS, WIDTH, Block, Functional, attend, data
from learning import Net, choices, everything, muon, train, wanted
from paddle import nn
from paddle.distributed.fleet.utils import recompute

from paddle_muon import Blocks, Muon, MuonParamInfo, QKClip, load_checkpoint, register_model_type, save_checkpoint
from paddle_muon.checkpoint import flex_choices
from paddle_muon.params.model_types import MODEL_TYPES
from paddle_muon.tracing import graph, listening, roles, trace

pytestmark = pytest.mark.filterwarnings("ignore:When training")
needs_flex = pytest.mark.skipif(not hasattr(dist, "ShardedWeight"), reason="Paddle is too old")


@pytest.fixture(autouse=True)
def _nobody_else_waits():
    for waiter in list(listening._listener.waiters) if listening._listener else ():
        listening.stop_waiting(waiter)


def assert_as_declared(script):
    """`script` takes whether to declare, and returns the model and its optimizer."""
    results = []
    for declared in (True, False):
        with no_notices("Names decide"):
            model, optimizer = script(declared)
        results.append((everything(model) | tensors_of(optimizer), choices(optimizer), model.calls))
    assert_same(results[1][0], results[0][0])
    assert results[1][1:] == results[0][1:]
    assert results[1][1] == wanted()


def recomputed(reentrant):
    return functools.partial(recompute, use_reentrant=reentrant, preserve_rng_state=False)


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("call", [Block.__call__, recomputed(True), recomputed(False)])
def test_the_run_is_the_declared_one_bit_for_bit(call, passes):
    def script(declared):
        optimizer = muon(model := Net(call=call), declared)
        train(model, optimizer, passes=passes)
        return model, optimizer

    assert_as_declared(script)


def test_a_fused_model_trains_as_its_unfused_twin_does():
    fused, twin = Net(), Net(fused=False)
    for model in (fused, twin):
        train(model, muon(model, False))
    for one, other in zip(fused.y, twin.y):
        for got, want in zip(one.a.parts() + one.c.parts(), other.a.parts() + other.c.parts()):
            np.testing.assert_allclose(got, want, atol=2e-4)


@pytest.mark.card
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_under_amp_with_a_first_step_that_overflows(level):
    def script(declared):
        paddle.seed(0)
        model, scaler = Net(dropout=0), make_scaler(64.0)
        model, optimizer = paddle.amp.decorate(model, muon(model, declared), level=level)
        for step in range(3):
            with paddle.amp.auto_cast(level=level):
                loss = model(data(step)).astype("float32").square().mean()
            scaler.scale(loss * (1 if step else np.inf)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad(set_to_zero=False)
        return model, optimizer

    assert_as_declared(script)


@pytest.mark.cpu
@pytest.mark.parametrize("full_graph", [False, True])
def test_under_to_static_only_the_first_pass_runs_in_python(full_graph):
    results = []
    for declared in (True, False):
        paddle.seed(0)
        model = nn.Sequential(nn.Linear(WIDTH, 8), nn.GLU(), nn.Dropout(0.2), nn.Linear(4, 3))
        infos = {r"0\.weight": Blocks([4, 4]), r"3\.weight": MuonParamInfo(False)} if declared else None
        optimizer = Muon(0.02, model=model, muon_param_info_map=infos, infer_layouts=not declared)
        model = paddle.jit.to_static(model, full_graph=full_graph)
        train(model, optimizer, range(1))
        with mock.patch.object(type(model.forward), "_call_dygraph_function", side_effect=AssertionError):
            train(model, optimizer, range(1, 3))
        results.append(everything(model))
        assert choices(optimizer) == [2, "adamw"]
    for name, value in results[0].items():
        np.testing.assert_allclose(results[1][name], value, atol=1e-5)


@pytest.mark.cpu
def test_a_model_can_be_exported_while_the_optimizer_waits(tmp_path):
    model = Functional(lambda m, x: paddle.matmul(x, m.a) * 2, a=(12, 3))
    optimizer = Muon(model=model)
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([2, TOKENS, WIDTH])])
    np.testing.assert_allclose(
        values(paddle.jit.load(str(tmp_path / "model"))(data())), values(model(data())), atol=1e-6
    )
    assert "Provisional" in optimizer.summary()


@pytest.mark.parametrize("under_no_grad", [False, True])
def test_a_frozen_weight_has_its_layout_when_it_thaws(under_no_grad):
    def script(declared):
        def call(block, x):
            with paddle.set_grad_enabled(not (under_no_grad and frozen[0].stop_gradient)):
                return block(x)

        model = Net(call=call)
        frozen = [*model.x.parameters(), model.norm.weight, model.norm.bias, *model.y.parameters()]
        for param in frozen:
            param.stop_gradient = True
        with mock.patch("paddle_muon.optimizer.warn"):  # That no parameter takes Muon as yet.
            optimizer = muon(model, declared)
        train(model, optimizer, range(2))
        for param in frozen:
            param.stop_gradient = False
        train(model, optimizer, range(2, 4))
        return model, optimizer

    assert_as_declared(script)


def test_a_group_that_is_added_later_is_learned_too():
    def script(declared):
        model = Net()
        later = model.y[1].parameters()
        optimizer = muon(model, declared, parameters=model.parameters()[: -len(later)])
        train(model, optimizer, range(1))
        model.clear_gradients()
        optimizer._add_param_group({"params": later})
        train(model, optimizer, range(1, 3))
        return model, optimizer

    assert_as_declared(script)


def test_parameters_alone_are_enough_and_the_keys_stay():
    model, twin = Net(), Net()
    with no_notices():
        optimizer = muon(None, False, parameters=model.parameters())
        train(model, optimizer)
    train(twin, muon(twin, True))
    assert_same(*({name: values(x) for name, x in each.state_dict().items()} for each in (model, twin)))
    assert all(key.startswith("param_") for key in tensors_of(optimizer))


def test_parameters_alone_also_give_the_layers_types():
    model = nn.Sequential(nn.Conv1D(TOKENS, 6, 1), nn.Conv1D(6, 8, 3, groups=2), nn.Conv1D(8, 2, 1))
    train(model, optimizer := Muon(parameters=model.parameters()), range(1))
    assert [spec.layout.units for spec in optimizer.muon_state.specs if spec.is_muon] == [1, 2]


def ctc(logits):
    labels, lengths = paddle.to_tensor([[1, 2]] * 2, "int32"), paddle.to_tensor([TOKENS] * 2)
    return F.ctc_loss(logits.transpose([1, 0, 2]), labels, lengths, paddle.to_tensor([2, 2]))


HEADS = {
    "plain": (lambda: nn.Linear(WIDTH, 5), lambda y: F.cross_entropy(y, paddle.zeros([2, TOKENS], "int64"))),
    "convolutional": (lambda: nn.Conv1D(TOKENS, 3, 3), lambda y: F.sigmoid(y).mean()),
    "CTC": (lambda: nn.Linear(WIDTH, 5), ctc),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_takes_adamw(kind):
    make, loss = HEADS[kind]
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), make())
    optimizer = Muon(parameters=model.parameters())
    loss(model(data())).backward()
    optimizer.step()
    assert choices(optimizer) == [1, "adamw"]


def test_declarations_win():
    infos = {r"y\.0\.a\.": MuonParamInfo(), r"y\.1\.a\.": Blocks([16, 16]), r"^z\.": MuonParamInfo()}
    optimizer = Muon(model=(model := Net()), muon_param_info_map=infos, muon_exclude_patterns=[r"y\.0\.c"])
    train(model, optimizer, range(1))
    assert choices(optimizer) == [1, 1, 1, "adamw", 1, 1, 2, 2, 1, 1]


def test_the_summary_is_provisional_until_the_first_step():
    optimizer = muon(model := Net(), False)
    assert "Provisional" in optimizer.summary()
    train(model, optimizer, range(1))
    assert "Provisional" not in optimizer.summary()
    assert "output head, seen in the forward pass" in optimizer.summary()


def patched():
    owners = (paddle, paddle._C_ops, paddle.Tensor, paddle.autograd.PyLayer, paddle.base.core.eager)
    return [dict(vars(owner)) for owner in owners]


def test_nothing_stays_hooked_and_no_tensor_is_kept():
    Muon(model=Net(), infer_layouts=False)
    before, outputs = patched(), []
    optimizer = muon(model := Net(call=lambda block, x: outputs.append(weakref.ref(x)) or block(x)), False)
    loss = model(data()).mean()
    assert [reference() for reference in outputs] == [None, None]
    loss.backward()
    assert all(now[name] is value for now, old in zip(patched(), before) for name, value in old.items())
    assert list(map(len, patched())) == list(map(len, before))
    optimizer.step()
    assert choices(optimizer) == wanted()


def test_an_optimizer_that_is_dropped_unused_leaves_nothing_behind():
    matmul = paddle.matmul
    muon(Net(), False)
    gc.collect()
    data() + 1
    assert paddle.matmul is matmul


def test_evaluation_before_training_neither_counts_nor_piles_up():
    optimizer, total = muon(model := Net(), False), 0
    with mock.patch.object(trace, "_IDLE_OPERATORS", 300), paddle.no_grad():
        for _ in range(10):
            total = total + model.y[0](data()).mean()
    assert len(graph.calls_behind([listening._listener.trace.value(total)])) < 400
    train(model, optimizer, range(1))
    assert choices(optimizer) == wanted()


def test_each_of_two_optimizers_waits_for_a_pass_that_trains_its_weights():
    maker, judge = Net(), nn.Sequential(nn.Linear(7, 8), nn.GLU(), nn.Linear(4, 2))
    first, second = Muon(model=judge), Muon(model=maker)
    made = maker(data())
    for loss, optimizer in ((lambda: judge(made.detach()), first), (lambda: judge(made), second)):
        loss().mean().backward()
        optimizer.step()
    assert (choices(first), choices(second)) == ([2, "adamw"], [1, 1, *wanted()[2:]])


def test_an_optimizer_whose_layers_start_late_costs_others_nothing_and_still_learns():
    matmul, other, optimizer = paddle.matmul, nn.Linear(WIDTH, 3), muon(model := Net(), False)
    for _ in range(3):
        other(data()).mean().backward()
    assert paddle.matmul is matmul
    train(model, optimizer, range(1))
    assert choices(optimizer) == wanted()


def test_a_pass_that_ends_in_a_hidden_layer_does_not_make_it_a_head():
    model = nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    optimizer = Muon(model=model)
    model[:2](data()).mean().backward()
    model(data()).mean([1, 2]).backward(paddle.to_tensor([0.3, 0.7]))
    optimizer.step()
    assert choices(optimizer) == [1, 1, "adamw"]


def test_a_frozen_network_in_the_loss_hides_no_head():
    model, judge = nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, 8)), nn.Linear(8, 3)
    judge.weight.stop_gradient = True
    optimizer = Muon(model=model)
    ((made := model(data())).abs().mean() + judge(made).mean()).backward()
    optimizer.step()
    assert choices(optimizer) == [1, "adamw"]


def test_a_pylayer_whose_apply_was_kept_earlier_is_seen():
    class Doubled(paddle.autograd.PyLayer):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(lambda context, grad: 2 * grad)

    doubled = Doubled.apply
    train(model := Net(call=lambda block, x: doubled(block(x))), optimizer := muon(model, False), range(1))
    assert choices(optimizer) == wanted()


class Counting(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 8), nn.Linear(4, 3))
        self.count, self.seen = 0, []

    def forward(self, x):
        self.count += 1
        self.seen.append(np.random.rand())
        return self[1](F.glu(self[0](x))) * self.seen[-1]


@pytest.mark.cpu
@pytest.mark.parametrize("full_graph", [False, True])
def test_under_to_static_pythons_effects_happen_as_often_as_without_the_watching(full_graph):
    results = []
    for infer_layouts in (False, True):
        np.random.seed(0)
        model = paddle.jit.to_static(Counting(), full_graph=full_graph)
        train(model, optimizer := Muon(model=model, infer_layouts=infer_layouts))
        results.append((model.count, list(model.seen), np.random.rand()))
    assert results[0] == results[1]
    assert choices(optimizer) == [2, "adamw"]


def test_gradients_from_paddle_grad_count_as_a_pass():
    optimizer = muon(model := Net(), False)
    params = [param for param in model.parameters() if not param.stop_gradient]
    optimizer.apply_gradients(zip(params, paddle.grad(model(data()).mean(), params)))
    assert choices(optimizer) == wanted()


def test_a_copy_learns_for_itself():
    model = nn.Sequential(nn.Linear(WIDTH, 8), nn.GLU(), nn.Linear(4, 3))
    model, optimizer = copy.deepcopy((model, Muon(model=model)))
    train(model, optimizer, range(1))
    assert choices(optimizer) == [2, "adamw"]


@pytest.mark.parametrize(("owner", "name"), [(trace.Trace, "_end"), (graph, "_mark"), (roles.Roles, "_routes")])
def test_a_failure_of_the_watching_leaves_it_to_names_and_is_said_once(owner, name):
    optimizer, twin = muon(model := Net(), False), Net()
    with mock.patch.object(owner, name, side_effect=KeyError("broken")), noticed("Names decide.*broken") as heard:
        train(model, optimizer)
    train(twin, muon(twin, False, infer_layouts=False))
    assert len(heard) == 1
    assert_same(*({name: values(x) for name, x in each.state_dict().items()} for each in (model, twin)))


class Expert(nn.Sequential):
    def __init__(self, gated):
        super().__init__(nn.Linear(WIDTH, 8), nn.Linear(4, WIDTH))
        self.gated = gated

    def forward(self, x):
        return x + self[1](F.glu(self[0](x)) if self.gated else self[0](x).reshape([0, 0, 2, 4]).sum(2))


def test_an_expert_that_the_batch_missed_is_like_its_siblings_unless_it_is_built_otherwise():
    model = nn.LayerList([Expert(True), Expert(True), Expert(False)])
    optimizer = Muon(model=model)
    model[0](data()).mean().backward()
    with noticed(r"Names decide the rule and layout of 2\.0\.weight, 2\.1\.weight\."):
        optimizer.step()
    assert choices(optimizer) == [2, 1, 2, 1, 1, 1]


def test_a_later_micro_batch_of_the_first_step_counts_too():
    model = nn.LayerDict({"a": Expert(False), "b": Expert(True)})
    optimizer = Muon(model=model)
    for layer in model.values():
        layer(data()).mean().backward()
    optimizer.step()
    assert choices(optimizer) == [1, 1, 2, 1]


class Decoder(nn.Layer):
    """It reports a type whose QKV is grouped, and whose gate_up_proj is fused."""

    def __init__(self, model_type):
        super().__init__()
        self.config = SimpleNamespace(model_type=model_type, num_attention_heads=3)
        self.qkv_proj, self.gate_up_proj = nn.Linear(WIDTH, 36), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.gate_up_proj(attend(*self.qkv_proj(x).chunk(3, -1), 3))


def test_the_pass_overrules_the_table_but_not_a_registered_type():
    with mock.patch.dict(MODEL_TYPES):
        register_model_type("mine", {"gate_up_proj": Blocks([6, 6])})
        models = [Decoder("llama"), Decoder("mine")]
        optimizers = [Muon(model=model) for model in models]
        for model, optimizer in zip(models, optimizers):
            train(model, optimizer, range(1))
    assert optimizers[0].muon_state.specs[0].choice.info.order == "concatenated"
    assert list(map(choices, optimizers)) == [[3, 1], [3, 2]]


def test_qk_clip_needs_no_declaration():
    optimizer = Muon(0.0, model=(model := Decoder("unknown")))
    report, before = QKClip(optimizer, 1.0).watch(model.qkv_proj.weight), values(model.qkv_proj.weight)
    report(paddle.to_tensor([4.0, 1.0, 1.0]))
    train(model, optimizer, range(1))
    halved = np.isin(np.arange(36) // 4, [0, 3])
    np.testing.assert_allclose(values(model.qkv_proj.weight), before * np.where(halved, 0.5, 1), rtol=1e-6)


@pytest.mark.cpu
def test_the_work_is_linear_in_depth():

    def calls(depth):
        optimizer = muon(model := Net(depth, dropout=0), False)
        loss = model(data()).mean()
        with cProfile.Profile() as profile:
            loss.backward()
        optimizer.step()
        assert choices(optimizer) == wanted(depth)
        return pstats.Stats(profile).total_calls

    assert calls(40) < 10.5 * calls(4)


# Resuming.


def by_state_dict(path, model, optimizer, new_model, new_optimizer):
    paddle.save([model.state_dict(), optimizer.state_dict()], str(path / "both"))
    for target, state in zip((new_model, new_optimizer), paddle.load(str(path / "both"))):
        target.set_state_dict(state)


def by_checkpoint(path, model, optimizer, new_model, new_optimizer):
    save_checkpoint(path, model, optimizer)
    load_checkpoint(path, new_model, new_optimizer)


def views(model, optimizer):
    weights = model.sharded_state_dict()
    return weights | optimizer.sharded_state_dict(weights)


def by_paddles_checkpoint(path, model, optimizer, new_model, new_optimizer, left_out="nothing"):
    dist.save_state_dict({k: view for k, view in views(model, optimizer).items() if left_out not in k}, str(path))
    dist.load_state_dict(views(new_model, new_optimizer), str(path))


WAYS = [by_state_dict, by_checkpoint, pytest.param(by_paddles_checkpoint, marks=[needs_flex, pytest.mark.cpu])]


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("resume", WAYS)
def test_a_resumed_run_has_what_was_learned_or_learns_it(resume, steps, tmp_path):
    def script(declared):
        optimizer = muon(model := Net(), declared)
        train(model, optimizer, range(steps))
        if not declared:
            old, model = model, Net()
            resume(tmp_path, old, optimizer, model, optimizer := muon(model, False))
            model.calls = old.calls
            assert ("Provisional" in optimizer.summary()) == (steps == 0)
        train(model, optimizer, range(steps, 4))
        return model, optimizer

    assert_as_declared(script)


def without_a_record(*arguments):
    """As 67b7904 saved it."""
    by_paddles_checkpoint(*arguments, left_out=flex_choices.PREFIX)


@pytest.mark.parametrize("resume", [*WAYS, pytest.param(without_a_record, marks=[needs_flex, pytest.mark.cpu])])
def test_state_that_was_saved_under_names_goes_on_under_them(resume, tmp_path):
    old, new = Net(), Net()
    by_names, optimizer = muon(old, False, infer_layouts=False), muon(new, False)
    train(old, by_names, range(2))
    resume(tmp_path, old, by_names, new, optimizer)
    for model, stepped in ((old, by_names), (new, optimizer)):
        train(model, stepped, range(2, 4))
    assert_same(tensors_of(optimizer), tensors_of(by_names))
    assert choices(optimizer) == [1] * 10


@needs_flex
@pytest.mark.cpu
def test_paddles_checkpoint_from_5f048f8_keeps_the_weights_whole_that_it_did_not_know(tmp_path):
    old, new = Decoder("unknown"), Decoder("qwen2")
    train(old, by_names := Muon(model=old, infer_layouts=False), range(1))
    with noticed("keep the rule"):
        by_paddles_checkpoint(tmp_path, old, by_names, new, optimizer := Muon(model=new), left_out="muon_state.")
    train(new, optimizer, range(1))
    assert choices(optimizer) == [1, 1]


@pytest.mark.parametrize("flex", [False, pytest.param(True, marks=[needs_flex, pytest.mark.cpu])])
def test_adamws_state_reaches_the_head_that_is_found_after_it_was_loaded(flex, tmp_path):
    def script(declared):
        model = Net()
        train(model, adamw := paddle.optimizer.AdamW(0.01, parameters=model.parameters()), range(2))
        optimizer = muon(model, declared)
        if flex:
            by_paddles_checkpoint(tmp_path / str(declared), model, adamw, model, optimizer)
        else:
            optimizer.load_adamw_state(adamw.state_dict())
        train(model, optimizer, range(2, 4))
        assert optimizer.metrics()["step"] == 4
        return model, optimizer

    assert_as_declared(script)


@needs_flex
def test_views_that_are_held_from_the_start_stay_live():
    optimizer = muon(model := Net(), False)
    held = views(model, optimizer)
    with noticed("holds sharded_state_dict"):
        train(model, optimizer, range(1))
    assert np.array_equal(values(held["z.weight.moment1_0"].local_tensor), tensors_of(optimizer)["z.weight.moment1_0"])
    assert values(held["z.weight.moment1_0"].local_tensor).any()


def test_a_weight_that_is_edited_after_adamws_state_was_loaded_keeps_the_edit():
    model = Functional(lambda m, x: x @ m.a.astype("float32") @ m.b.astype("float32"), a=(12, 8), b=(8, 3))
    model.to(dtype="bfloat16")
    state = {"master_weights": {param.name: param.astype("float32") for param in model.parameters()}}
    for param in model.parameters():
        state |= {f"{param.name}_moment{n}_0": paddle.ones(param.shape) for n in (1, 2)}
        state |= {f"{param.name}_beta{n}_pow_acc_0": paddle.to_tensor([0.81]) for n in (1, 2)}
    optimizer = Muon(0.0, model=model)
    optimizer.load_adamw_state(state)
    model.b.set_value(paddle.to_tensor(randn(8, 3, seed=5)).astype("bfloat16"))
    edited = values(model.b)
    train(model, optimizer, range(1))
    assert choices(optimizer) == [1, "adamw"]
    np.testing.assert_array_equal(values(model.b), edited)
