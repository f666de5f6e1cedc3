"""Work, counted from the launches that a step makes."""

import paddle

from paddle_muon.backends.base import Operands
from paddle_muon.core.layout import BlockView
from paddle_muon.ortho.methods import Orthogonalizer
from paddle_muon.ortho.schedules import make_schedule

N, M = 2048, 8192


def step(backend):
    stack = BlockView(0, (), ((N, M),), ((M, 1),))
    parts = [(Operands(*(paddle.empty([N * M], "float32") for _ in range(3))), stack)]
    ortho = Orthogonalizer(backend, make_schedule("quintic", None, None), "auto", "float16")
    backend.descend(parts, ortho(*backend.directions(parts, 0.95, True, None)[:2]), 0.99, 0.01)


def test_a_4_to_1_block_costs_at_most_half_the_standard_flops(backend, launches):
    step(backend)
    # In the interpreter every product is a kernel. Whole tiles count, with what they waste on the diagonal.
    flops = sum(
        2 * programs * args["ROWS"] * args["COLS"] * args["depth"]
        for name, programs, args in launches
        if name == "product"
    )
    standard = 5 * (4 * N * N * M + 2 * N**3)
    assert 0.4 < flops / standard <= 0.5


def test_a_step_makes_three_elementwise_passes_over_the_matrix(backend, launches):
    step(backend)
    passes = [
        name
        for name, _, args in launches
        if name != "product" and any(hasattr(x, "array") and x.array.size >= N * M for x in args.values())
    ]
    assert passes == ["advance", "rescale", "descend"]
