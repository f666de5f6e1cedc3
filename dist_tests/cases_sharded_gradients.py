"""`shard_gradients=True`. The cases for experts, tensor parallelism and pipelines take it as one of their ways."""

import contextlib
import gc
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from cases_device import amp_loss, amp_model, amp_muon
from cases_long_runs import Looped
from cases_parity import assert_parity
from helpers import ON_CARD, assert_same, make_scaler, parameter, randn, tensors_of, unit_muon, values
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer
from ranks import BACKENDS, alone_state, make_model, make_muon, small_buckets, whole_state
from reference import relative_error
from registry import case
from simulated_device.counters import counted, resident_bytes

from paddle_muon import Muon, MuonShardingOptimizer, load_checkpoint, save_checkpoint
from paddle_muon._paddle import autograd, memory
from paddle_muon.distributed.transport import Transport


@contextlib.contextmanager
def sharding_gradients(context, **settings):
    context.configure(shard_gradients=True, **settings)
    with small_buckets():
        yield


def moments(context, optimizer):
    return {name: state for (name, slot), state in whole_state(context, optimizer).items() if slot == "moment1"}


@case("sharding3", "data2-sharding2", backend=BACKENDS, dtype=["bfloat16", "float32"])
def sharded_gradients_accumulate_and_match_one_process(context, backend, dtype):
    with sharding_gradients(context, comm_overlap=dtype == "float32"):
        assert_parity(context, dtype, dtype != "float32", micro_batches=2, backend=backend)


@case("sharding2", clip=["norm", "value"], measured=True)
def sharded_gradients_take_any_clip_with_offload(context, clip):
    clips = {"norm": nn.ClipGradByNorm(0.05), "value": nn.ClipGradByValue(0.01)}
    with sharding_gradients(context):
        assert_parity(
            context, grad_clip=clips[clip], offload="disk", offload_dir=context.directory, muon_max_group_bytes=400
        )


@case("sharding2", wrapper=["between", "outside"])
def a_mix_precision_optimizer_drops_sharded_gradients_too(context, wrapper):
    def wrap(muon):
        mixed = MixPrecisionOptimizer(MuonShardingOptimizer(muon, shard_gradients=True))
        optimizer = fleet.distributed_optimizer(mixed) if wrapper == "between" else mixed
        sum(param.astype("float32").sum() for param in muon._parameter_list).backward()
        optimizer.clear_grad()
        return optimizer

    assert_parity(context, wrap=wrap)


@case("sharding3")
def every_backward_pass_frees_its_gradients_in_messages_no_larger_than_a_bucket(context):
    model, sizes, reduce = make_model(), [], Transport.reduce_to_owners

    def watched(self, parts):
        sizes.append(sum(vector.shape[0] for vector, _ in parts))
        return reduce(self, parts)

    with sharding_gradients(context):
        optimizer = context.shard(make_muon(model))
        with mock.patch.object(Transport, "reduce_to_owners", watched):
            for number in range(2):
                model(number).backward()
                assert all(grad is None for grad in autograd.gradients(model.parameters()))
            optimizer.step()
    assert max(sizes) <= 300
    assert sum(sizes) == 2 * sum(int(param.size) for param in model.parameters())


@case("sharding4", on="simulated")
def with_sharded_gradients_a_bf16_model_peaks_under_6_5_bytes_an_element(context):
    def peak(shard_gradients):
        gc.collect()
        before = resident_bytes()
        context.configure(comm_buffer_size_MB=1, shard_gradients=shard_gradients)
        model = nn.Sequential(*(nn.Linear(*shape) for shape in [(32, 2048), (2048, 32)] * 24)).to(dtype="bfloat16")
        MixPrecisionLayer(model, "bfloat16")
        options = {"grad_clip": nn.ClipGradByGlobalNorm(1.0), "muon_max_group_bytes": 1 << 18, "ns_steps": 1}
        optimizer = context.shard(Muon(model=model, **options))
        built = resident_bytes() - before
        with counted() as counts:
            for _ in range(2):
                for _ in range(2):
                    model(paddle.ones([1, 32], "bfloat16")).astype("float32").sum().backward()
                optimizer.step()
                optimizer.clear_grad()
        return (built + counts["temporary_bytes"]) / sum(int(param.size) for param in model.parameters())

    whole, sharded = peak(False), peak(True)
    print(f"Peak bytes an element: {sharded:.2f} with shard_gradients, {whole:.2f} without")
    assert 5 < sharded <= 6.5 and 8 < whole < 9, (sharded, whole)


@case("sharding2", on="simulated")
def a_backward_pass_with_sharded_gradients_never_waits_on_the_host(context):
    weights = [parameter(randn(16, 16)) for _ in range(8)]
    with sharding_gradients(context):
        optimizer = context.shard(unit_muon(weights))
        for _ in range(2):
            with counted() as backward:
                sum(weight.sum() for weight in weights).backward()
            with counted() as step:
                optimizer.step()
    assert (backward["syncs"], step["syncs"]) == (0, 2)
    assert (backward["collectives.reduce"], step["collectives.reduce"]) == (8, 0)


@case("sharding3", "data2-sharding2")
def ranks_may_use_any_parameters_in_any_order_in_any_number_of_passes(context):
    shapes = [(16, 16), (40,), (3, 10, 12), (700,), (16, 16), (20, 15)] * 2
    for seed in range(6):
        weights = [parameter(randn(*shape)) for shape in shapes]
        weights[1].sequence_parallel = True
        with sharding_gradients(context):
            optimizer, wanted = context.shard(unit_muon(weights, momentum=0.0, adam_beta1=0.0)), {}
            for number in range(3):
                sums = {}
                for rank in range(context.size):
                    random = np.random.default_rng([seed, number, rank])
                    for _ in range(random.integers(4)):
                        used = random.permutation(len(weights))[: random.integers(1, len(weights) + 1)]
                        factors = random.integers(1, 9, len(used)).tolist()
                        for index, factor in zip(used, factors):
                            sums[index] = sums.get(index, 0) + factor
                        if rank == context.rank:
                            sum((weights[i] * factor).sum() for i, factor in zip(used, factors)).backward()
                optimizer.step()
                optimizer.clear_grad(set_to_zero=False)
                wanted |= {f"param_{index}": total / context.size for index, total in sums.items()}
                for name, moment in moments(context, optimizer).items():
                    np.testing.assert_allclose(
                        moment, wanted.get(name, 0), rtol=1e-6, err_msg=f"{seed} {number} {name}"
                    )


@case("sharding2", order=["as defined", "reversed", "interleaved"])
def the_buckets_come_to_follow_the_backward_pass_and_do_not_wait_long_for_an_unused_weight(context, order):
    weights, held, reduce = [parameter(randn(16, 16) / 4) for _ in range(13)], [], Transport.reduce
    used = {"as defined": weights[:-1], "reversed": weights[-2::-1], "interleaved": weights[:-1:2] + weights[1::2]}[
        order
    ]

    def watched(self, vector, owner):
        held.append(sum(grad is not None for grad in autograd.gradients(weights)))
        return reduce(self, vector, owner)

    with sharding_gradients(context), mock.patch.object(Transport, "reduce", watched):
        optimizer = context.shard(unit_muon(weights, 0.01, infer_layouts=False))
        for _ in range(2):
            held.clear()
            x = paddle.ones([1, 16])
            for weight in used:
                x = x @ weight
            x.sum().backward()
            optimizer.step()
            assert max(held) <= 3
    assert len(held) == len(weights)


@case("sharding2")
def with_sharded_gradients_zeros_count_and_unused_weights_do_not_decay(context):
    unused, rare = parameter(np.ones(9)), parameter(np.ones(9))
    with sharding_gradients(context):
        optimizer = context.shard(unit_muon([unused, rare, parameter(randn(2, 2))], 0.1, weight_decay=0.1))
        if context.rank:
            rare.sum().backward()
        optimizer.step()
        for clear in (True, True, None, False):  # A step uses its gradients up, whether or not they are cleared.
            before = values(rare)
            clear is None or optimizer.clear_grad(clear)
            optimizer.step()
            assert (values(rare) != before).any() == bool(clear)
    np.testing.assert_array_equal(values(unused), 1)
    np.testing.assert_allclose(moments(context, optimizer)["param_1"], 0.5 * 0.1 * 0.9**2, rtol=1e-5)


@case("sharding2", reentrant=[True, False])
def recompute_may_share_a_weight_under_sharded_gradients(context, reentrant):
    def run(**options):
        context.configure(**options)
        model = Looped()
        optimizer = context.shard(unit_muon(None, 0.1, model=model))
        for micro in range(2):
            model(10 * micro + context.rank, 3, use_reentrant=reentrant).backward()
        optimizer.step()
        return moments(context, optimizer)

    got = run(shard_gradients=True)
    assert all(relative_error(got[name], want) < 1e-5 for name, want in run().items())


@case("sharding2", on="card", scaler=["plain", "fleet", "unscale first", "minimize"], overlap=[False, True])
def a_scaler_unscales_sharded_gradients_and_skips_on_every_rank(context, scaler, overlap):
    weights = [parameter(randn(16, 16)), parameter(randn(16, 16)), parameter(randn(5))]
    with sharding_gradients(context, comm_overlap=overlap):
        optimizer = context.shard(unit_muon([{"params": weights}] if overlap else weights, adam_beta1=0.95))
        scaling = make_scaler(64.0) if scaler == "plain" else fleet.distributed_scaler(make_scaler(64.0))
        for factor in (np.inf if context.rank else 1.0, 3.0):
            loss = scaling.scale(weights[0].sum() * factor + (weights[1].sum() + weights[2].sum()) * 3)
            loss.backward()
            if scaler == "unscale first":
                scaling.unscale_(optimizer)
            scaling.minimize(optimizer, loss) if scaler == "minimize" else (scaling.step(optimizer), scaling.update())
            optimizer.clear_grad()
    assert scaling._scale.item() == 32
    for moment in moments(context, optimizer).values():
        np.testing.assert_allclose(moment, 0.15, rtol=1e-5)


@case("sharding2", on="card", decorate=["first", "last"])
def master_grad_works_with_sharded_gradients(context, decorate):
    model, twin, amp = amp_model(), amp_model(), {"level": "O2", "dtype": "bfloat16", "master_grad": True}
    twin, alone = paddle.amp.decorate(twin, amp_muon(twin), **amp)
    with sharding_gradients(context):
        if decorate == "first":
            optimizer = context.shard(paddle.amp.decorate(model, amp_muon(model), **amp)[1])
        else:
            optimizer = paddle.amp.decorate(model, MuonShardingOptimizer(amp_muon(model), shard_gradients=True), **amp)[
                1
            ]
        for number in range(3):
            for micro in range(2):
                amp_loss(model, "bfloat16", 100 * number + 10 * micro + context.rank).backward()
                for rank in range(2):
                    (amp_loss(twin, "bfloat16", 100 * number + 10 * micro + rank) / 2).backward()
            assert not (number and any(grad is not None for grad in autograd.gradients(model.parameters())))
            for each in (optimizer, alone):
                each.step()
                each.clear_grad()
            state = whole_state(context, optimizer)
            for key, want in alone_state(alone).items():
                assert relative_error(state[key], want) < 1e-4, (number, key)
            twin.set_state_dict(model.state_dict())


@case("sharding2", way=["checkpoint", "state dict"], encoded=[False, True])
def sharded_gradients_resume_from_a_run_without_them_under_its_owners(context, way, encoded):
    options = {"momentum_dtype": "int8", "compact_master": True} if encoded else {}

    def go_on(model, optimizer, steps):
        for number in steps:
            model((number, context.rank)).backward()
            assert (autograd.gradient(model.parameters()[0]) is None) == (model is fresh)
            optimizer.step()
            optimizer.clear_grad()
        return whole_state(context, optimizer) | {name: values(param) for name, param in model.named_parameters()}

    model, fresh, path = make_model(), make_model(), context.directory / "unsharded-gradients"
    optimizer = context.shard(make_muon(model, grad_clip=None, **options))
    go_on(model, optimizer, range(2))
    with sharding_gradients(context):
        resumed = context.shard(make_muon(fresh, grad_clip=None, **options))
        if way == "checkpoint":
            save_checkpoint(path, model, optimizer)
            load_checkpoint(path, fresh, resumed)
        else:
            fresh.set_state_dict(model.state_dict())
            resumed.set_state_dict(optimizer.state_dict())
            assert_same(tensors_of(resumed), tensors_of(optimizer))
        got = go_on(fresh, resumed, [2])
    for key, want in go_on(model, optimizer, [2]).items():
        np.testing.assert_allclose(got[key], want, atol=1 if encoded else 1e-2, rtol=1e-4, err_msg=str(key))


@case("sharding3", dtype=["bfloat16", "int8"])
def encoded_state_does_not_depend_on_the_sharding_degree(context, dtype):
    def run(wrap, grad_of):
        model = nn.ParameterList([parameter(randn(*shape), "bfloat16") for shape in [(5, 20, 30), (30, 20), (77,)]])
        optimizer = wrap(Muon(0.01, model=model, momentum_dtype=dtype, compact_master=True, backend="paddle"))
        for seed in range(3):
            for param in model:
                param.main_grad = paddle.to_tensor(grad_of(np.round(64 * randn(*param.shape, seed=seed))))
            optimizer.step()
        return optimizer

    context.configure(comm_overlap=ON_CARD)
    got = whole_state(context, run(context.shard, lambda grad: grad * 3 * (context.rank == 1)))
    for key, want in alone_state(run(lambda muon: muon, lambda grad: grad)).items():
        if key[1] != "master_remainder":
            assert (np.abs(got[key] - want) <= 1e-4 * np.abs(want)).mean() > 0.99, key


@case("sharding2")
def a_thawed_weight_and_an_expert_of_one_rank_get_their_gradients(context):
    own_group = [dist.new_group([rank]) for rank in range(2)][context.rank]
    dense, thawing, expert = (parameter(randn(16, 16)) for _ in range(3))
    thawing.stop_gradient, expert.color = True, {"color": "experts", "group": own_group}
    with sharding_gradients(context):
        optimizer = context.shard(unit_muon([dense, thawing, expert], momentum=0.0))
        for _ in range(3):
            for _ in range(2):
                ((dense + thawing + expert) * (1 + context.rank)).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
            for (name, _), moment in alone_state(optimizer).items():
                np.testing.assert_allclose(moment, 2 + 2 * context.rank if name == "param_2" else 3, rtol=1e-6)
            thawing.stop_gradient = False


@case("sharding2")
def what_cannot_work_with_sharded_gradients_is_refused_by_name(context):
    weight = parameter(randn(4, 4), "bfloat16")
    with pytest.raises(ValueError, match="shard_gradients must be"):
        MuonShardingOptimizer(unit_muon([weight]), shard_gradients="yes")
    with pytest.raises(ValueError, match="disagree about shard_gradients"):
        MuonShardingOptimizer(unit_muon([weight]), shard_gradients=bool(context.rank))
    older = MuonShardingOptimizer(unit_muon([weight], compact_master=True), shard_gradients=True)
    with pytest.raises(NotImplementedError, match="minimize cannot leave parameters out"):
        older.minimize(None, no_grad_set=[weight])
    with pytest.raises(NotImplementedError, match="With compact_master" if memory.CAN_RELEASE else "Upgrade"):
        older.clear_param_storage(None)
    weight.astype("float32").sum().backward()
    with pytest.raises(NotImplementedError, match="has not unscaled the gradients"):
        older._set_auxiliary_var("found_inf", False)
    with pytest.raises(RuntimeError, match="has sent these parameters' gradients"):
        unit_muon([weight]).step()


@case("sharding3", reentrant=[False, True])
def a_backward_pass_is_one_round_whatever_it_skips_so_a_script_may_make_collectives_after_it(context, reentrant):
    layers, sent, reduce = [nn.Linear(16, 16) for _ in range(6)], [], Transport.reduce
    with (
        sharding_gradients(context),
        mock.patch.object(Transport, "reduce", lambda *a: sent.append(a[1].shape[0]) or reduce(*a)),
    ):
        optimizer = context.shard(unit_muon(None, model=nn.LayerList(layers), infer_layouts=False))
        for _ in range(2):
            x = parameter(randn(2, 16))
            for layer in [layers[1:], layers[::2], layers[3:4]][context.rank]:
                x = recompute(layer, x) if reentrant else layer(x)
            x.sum().backward()
            assert not any(layer.weight.grad is not None for layer in layers)
            dist.all_reduce(total := paddle.ones([1]), group=context.hcg.get_sharding_parallel_group())
            assert total.item() == 3
            optimizer.step()
    assert sum(sent) == 2 * 6 * 17 * 16


@case("sharding2", way=["optimizer", "model", "on one rank"])
def a_backward_pass_can_be_dropped_under_sharded_gradients(context, way):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    with sharding_gradients(context):
        optimizer = context.shard(unit_muon(None, model=model, momentum=0.0, adam_beta1=0.0))
        for _ in range(2):
            if context.rank or way != "on one rank":
                sum(100 * param.sum() for param in model.parameters()).backward()
            if way == "model":
                with pytest.raises(NotImplementedError, match="only one layer's"):
                    model[0].clear_gradients()
            model.clear_gradients() if way == "model" else optimizer.clear_grad()
            sum(param.sum() for param in model.parameters()).backward()
            optimizer.step()
            optimizer.clear_grad()
            assert {value for moment in moments(context, optimizer).values() for value in moment} == {1}
        optimizer.step()
        with pytest.raises(RuntimeError, match="some ranks dropped a backward pass"):
            if context.rank:
                model[0].weight.sum().backward()
            optimizer.clear_grad()
            optimizer.step()
