"""Rounding with and without a Hessian."""

import pytest
import torch
from support import relative

from rbln_quant.quant.rounding import round_groups_clipped, round_rows_clipped
from rbln_quant.quant.solver import Solver


@pytest.mark.parametrize("seed", range(5))
def test_int4_without_data_spares_the_largest_weights(seed):
    torch.manual_seed(seed)
    weight = torch.distributions.StudentT(4).sample((32, 512))
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    result, step = round_rows_clipped(weight, "int4")[0], weight.abs().amax(1, keepdim=True) / 7 + 1e-30
    assert ((result.dequantize() - weight).abs() <= 1.1 * result.scale).all()
    assert relative(result.dequantize(), weight) < 0.95 * relative((weight / step).round() * step, weight)


@pytest.mark.parametrize("seed", range(5))
def test_the_solver_beats_rounding_and_descent_never_hurts(seed):
    torch.manual_seed(seed)
    x, weight = torch.randn(500, 80) @ torch.randn(80, 80), torch.randn(24, 80)
    solver = Solver.prepare(x.T @ x, "int4", 1e-4, "x")
    results = [round_rows_clipped(weight, "int4")[0].dequantize()]
    for passes in (0, 3):
        codes, scale = solver.solve(weight, trials=4, passes=passes)
        assert torch.equal(codes, codes.round().clamp(-8, 7))
        results.append(codes * scale)
    plain, gptq, descended = (relative(x @ result.T, x @ weight.T) for result in results)
    assert descended <= gptq * 1.001 < 0.85 * plain


@pytest.mark.parametrize("seed", range(3))
def test_groups_beat_one_scale_for_the_row_and_rounding_in_groups(seed):
    torch.manual_seed(seed)
    x = torch.randn(900, 192) @ torch.randn(192, 192) * torch.rand(192)
    weight = torch.randn(24, 192) * (torch.rand(24, 3) ** 2).repeat_interleave(64, 1)
    weight[0, :64] = 0
    solver = Solver.prepare(x.T @ x, "int4", 1e-3, "x")
    codes, scale = solver.solve(weight, trials=4, passes=1, group_size=64)
    assert scale.shape == (24, 3) and (scale > 0).all() and torch.equal(codes, codes.round().clamp(-8, 7))
    others = [
        torch.mul(*solver.solve(weight, trials=4, passes=1)),
        round_groups_clipped(weight, "int4", 64)[0].dequantize(),
    ]
    grouped, *errors = (relative(x @ w.T, x @ weight.T) for w in (codes * scale.repeat_interleave(64, 1), *others))
    assert grouped < 0.95 * min(errors)


@pytest.mark.parametrize("damping", [0.01, 1e-9])
def test_a_singular_hessian(damping):
    torch.manual_seed(0)
    x, weight = torch.randn(8, 64), torch.randn(16, 64)
    x[:, 0], x[:, 1], weight[0] = 0, x[:, 2], 0
    solver = Solver.prepare(x.T @ x, "int4", damping, "x")
    codes, scale = solver.solve(weight, trials=2, passes=1)
    assert (codes * scale).isfinite().all() and (scale > 0).all()
    assert (solver.damping > damping) == (damping < 1e-8)
