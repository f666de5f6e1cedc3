"""PaddleScience's own `Solver`, with two models and an equation that has a parameter."""

import numpy as np
import paddle
import ppsci
from helpers import assert_same, randn, values
from omegaconf import OmegaConf

CONFIG = "{name: Muon, lr: 0.01, weight_decay: 0.1, beta2: 0.99, one_dim_param_no_weight_decay: true}"


def solver(folder, **options):
    models = [ppsci.arch.MLP(("x", "y"), (output,), 2, 8) for output in "uv"]
    equation = ppsci.equation.PDE()
    equation.learnable_parameters.append(scale := paddle.create_parameter([], "float32", is_bias=True))
    equation.add_equation("sum", lambda out: out["u"] + out["v"] * scale)
    data = {"name": "IterableNamedArrayDataset", "input": {"x": randn(16, 1), "y": randn(16, 1, seed=1)}}
    data["label"] = {"sum": np.sin(randn(16, 1)), "v": randn(16, 1, seed=1) ** 2}
    outputs = {**equation.equations, "v": lambda out: out["v"]}
    constraint = ppsci.constraint.SupervisedConstraint({"dataset": data}, ppsci.loss.MSELoss(), outputs)
    optimizer, _ = ppsci.optimizer.build_optimizer(dict(OmegaConf.create(CONFIG)), (*models, equation), 2, 2)
    settings = {"epochs": 2, "iters_per_epoch": 2, "save_freq": 1, "device": "cpu", "equation": {"e": equation}}
    return ppsci.solver.Solver(
        ppsci.arch.ModelList(models), {"fit": constraint}, str(folder), optimizer, **settings | options
    )


def weights(solver):
    return dict(enumerate(map(values, solver.optimizer._parameter_list)))


def test_it_trains_with_muon_and_resumes_with_the_same_updates(first_step, tmp_path):
    whole = solver(tmp_path / "whole")
    whole.train()
    assert {"0.linears.1.weight", "1.linears.1.weight"} <= set(first_step)
    matrices = [spec for spec in whole.optimizer.muon_state.specs if spec.is_muon]
    assert [spec.name for spec in matrices] == [f"{model}.linears.{layer}.weight" for model in "01" for layer in "01"]
    assert whole.equation["e"].parameters()[0].item() != 0
    rest = solver(tmp_path / "rest", checkpoint_path=str(tmp_path / "whole/checkpoints/epoch_1"))
    rest.train()
    assert_same(weights(rest), weights(whole))
