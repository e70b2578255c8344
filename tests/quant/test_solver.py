"""Rounding with and without a Hessian."""

from functools import partial

import pytest
import torch
from support import relative

from rbln_quant.quant.formats import INT4
from rbln_quant.quant.rounding import round_groups_clipped, round_rows_clipped
from rbln_quant.quant.solver import Solver, ridge_fit
from rbln_quant.quant.two_sided import Sensitivity, solve_two_sided


def prepared(x, damping):
    return Solver.prepare((x.T @ x)[None], INT4, torch.tensor([[damping]]), "x")


def solved(solver, weight, **options):
    return [part[0] for part in solver.solve(weight[None], **options)]


def gptq_as_published(weight, hessian, scale):
    """Algorithm 1 of Frantar et al., with the columns by falling energy, in float64."""
    order = hessian.diagonal().argsort(descending=True)
    weight, codes = weight[:, order].double(), []
    upper = torch.linalg.cholesky(hessian[order][:, order].double().inverse(), upper=True)
    for j in range(len(order)):
        codes.append((weight[:, j] / scale).round().clamp(-8, 7))
        weight[:, j:] -= ((weight[:, j] - codes[-1] * scale) / upper[j, j])[:, None] * upper[j, j:]
    return torch.stack(codes, 1)[:, order.argsort()]


@pytest.mark.parametrize("seed", range(3))
def test_the_codes_are_gptqs(seed):
    torch.manual_seed(seed)
    x, weight = torch.randn(900, 300) @ torch.randn(300, 300) * torch.rand(300), torch.randn(20, 300)
    damped = x.T @ x + 0.05 * x.square().sum(0).mean() * torch.eye(300)
    codes, _ = solved(prepared(x, 0.05), weight, trials=1, scale=torch.full((1, 20, 1), 0.4))
    same_rows = (codes == gptq_as_published(weight, damped, 0.4)).all(1)
    assert same_rows.sum() >= 19  # a near tie may fall the other way, and changes the rest of its row


@pytest.mark.parametrize("group_size", [None, 64])
def test_a_batch_is_solved_as_its_linears_are_alone(group_size):
    torch.manual_seed(0)
    x, weights = torch.randn(3, 400, 192) * torch.rand(3, 1, 192), torch.randn(3, 40, 192)
    x[1, 8:] = 0  # so that this one alone needs more damping
    dampings = [0.01, 1e-10, 0.3]
    solver = Solver.prepare(x.mT @ x, INT4, torch.tensor(dampings)[:, None], "x")
    assert (solver.boosts[:, 0] > 1).tolist() == [False, True, False]
    codes, scales = solver.solve(weights, trials=3, group_size=group_size)
    for number in (0, 2):
        alone = solved(prepared(x[number], dampings[number]), weights[number], trials=3, group_size=group_size)
        assert (codes[number] == alone[0]).all(1).sum() >= 39
        assert relative(scales[number], alone[1]) < 0.02


@pytest.mark.parametrize("with_prior", [False, True])
def test_a_ridge_fit_is_least_squares_with_the_prior_as_more_rows(with_prior):
    torch.manual_seed(0)
    x, y, prior = torch.randn(50, 30) * torch.rand(30), torch.randn(50, 7), torch.randn(7, 30) * with_prior
    energy = x.square().sum(0)
    rows = torch.diag((0.4 * (energy + energy.mean()) / 2).sqrt())
    expected = torch.linalg.lstsq(torch.cat([x, rows]), torch.cat([y, rows @ prior.T])).solution.T
    fitted = ridge_fit((x.T @ x)[None], (y.T @ x)[None], 0.4, "x", priors=prior[None] if with_prior else None)
    assert relative(fitted[0], expected) < 1e-5


@pytest.mark.parametrize(("seed", "blocks"), [(0, 1), (1, 4), (2, 2)])
def test_rounding_on_two_sides_lowers_the_error_that_the_next_map_sees(seed, blocks):
    torch.manual_seed(seed)
    size = 120 // blocks
    x, weight = torch.randn(500, 80) @ torch.randn(80, 80), torch.randn(120, 80)
    after = torch.randn(blocks, size // 4, size)
    solve = partial(prepared(x, 0.01).solve, trials=2)
    results = solve(weight[None]), solve_two_sided(weight[None], Sensitivity(after.mT @ after, 0.1), solve, "x")
    one, two = ((torch.block_diag(*after) @ (torch.mul(*each)[0] - weight) @ x.T).norm() for each in results)
    assert two < 0.8 * one


@pytest.mark.parametrize("seed", range(5))
def test_int4_without_data_spares_the_largest_weights(seed):
    torch.manual_seed(seed)
    weight = torch.distributions.StudentT(4).sample((32, 512))
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    result, step = round_rows_clipped(weight, INT4)[0], weight.abs().amax(1, keepdim=True) / 7 + 1e-30
    assert ((result.dequantize() - weight).abs() <= 1.1 * result.scale).all()
    assert relative(result.dequantize(), weight) < 0.95 * relative((weight / step).round() * step, weight)


@pytest.mark.parametrize("seed", range(5))
def test_the_solver_beats_rounding_and_more_trials_beat_one(seed):
    torch.manual_seed(seed)
    x, weight = torch.randn(500, 80) @ torch.randn(80, 80), torch.randn(24, 80)
    results = [round_rows_clipped(weight, INT4)[0].dequantize()]
    for trials in (1, 11):
        codes, scale = solved(prepared(x, 1e-4), weight, trials=trials)
        assert torch.equal(codes, codes.round().clamp(-8, 7))
        results.append(codes * scale)
    plain, one, several = (relative(x @ result.T, x @ weight.T) for result in results)
    assert several < one and several < 0.85 * plain


@pytest.mark.parametrize("seed", range(3))
def test_groups_beat_one_scale_for_the_row_and_rounding_in_groups(seed):
    torch.manual_seed(seed)
    x = torch.randn(900, 192) @ torch.randn(192, 192) * torch.rand(192)
    weight = torch.randn(24, 192) * (torch.rand(24, 3) ** 2).repeat_interleave(64, 1)
    weight[0, :64] = 0
    solver = prepared(x, 1e-3)
    codes, scale = solved(solver, weight, trials=4, group_size=64)
    assert scale.shape == (24, 3) and (scale > 0).all() and torch.equal(codes, codes.round().clamp(-8, 7))
    others = [
        torch.mul(*solved(solver, weight, trials=4)),
        round_groups_clipped(weight, INT4, 64)[0].dequantize(),
    ]
    grouped, *errors = (relative(x @ w.T, x @ weight.T) for w in (codes * scale.repeat_interleave(64, 1), *others))
    assert grouped < errors[0] and grouped < 0.8 * errors[1]


@pytest.mark.parametrize("damping", [0.01, 1e-9])
def test_a_singular_hessian(damping):
    torch.manual_seed(0)
    x, weight = torch.randn(8, 64), torch.randn(16, 64)
    x[:, 0], x[:, 1], weight[0] = 0, x[:, 2], 0
    solver = prepared(x, damping)
    codes, scale = solved(solver, weight, trials=2)
    assert (codes * scale).isfinite().all() and (scale > 0).all()
    assert bool(solver.boosts > 1) == (damping < 1e-8)
