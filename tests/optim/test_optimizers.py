"""Test each optimizer against a reference that shares no code with it."""

import dataclasses

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn

from mlip.config.schema import OptimizerConfig, TrainerConfig, build_config
from mlip.nn.layers import Linear
from mlip.optim.ema import MovingAverage
from mlip.optim.optimizer import Optimizer
from mlip.optim.schedule import Schedule
from mlip.parallel.strategy import Strategy
from mlip.parallel.world import World

RATE, BETA1, BETA2, DECAY, EVERY = 0.01, 0.9, 0.97, 0.1, 3


def gradients(shape, steps=14):
    rng = np.random.default_rng(0)
    rows, columns = rng.normal(size=(shape[0],) * 2), rng.normal(size=(shape[1],) * 2)
    return [rows @ rng.normal(size=shape) @ columns for _ in range(steps)]


def set_up(name, shape, block_size=64):
    model = nn.Sequential(Linear(shape[1], shape[0])).double()
    nn.init.ones_(model[0].weight)
    config = OptimizerConfig(name, RATE, DECAY, BETA1, BETA2, EVERY, block_size)
    return model[0].weight, Optimizer(config, Strategy(model, World()))


def ours(name, sequence, block_size=64):
    weight, optimizer = set_up(name, sequence[0].shape, block_size)
    for step, gradient in enumerate(sequence, 1):
        weight.grad = torch.tensor(gradient)
        optimizer.step(step)
    return weight.detach().numpy()


def descend(updates):
    weight = 1.0
    for update in updates:
        weight = weight * (1 - RATE * DECAY) - RATE * update
    return weight


def adam_direction(momentum, variance, step):
    return momentum / (1 - BETA1**step) / (np.sqrt(variance / (1 - BETA2**step)) + 1e-8)


def damped(statistic):
    return statistic / np.trace(statistic) + 1e-6 * np.eye(len(statistic))


def soap(sequence):
    """Follow algorithms 3 and 4 of the paper, from the identity."""
    bases = [np.eye(size) for size in sequence[0].shape]
    momentum, variance, statistics = 0, 0, [0, 0]
    for step, g in enumerate(sequence, 1):
        momentum = BETA1 * momentum + (1 - BETA1) * g
        variance = BETA2 * variance + (1 - BETA2) * (bases[0].T @ g @ bases[1]) ** 2
        yield bases[0] @ adam_direction(bases[0].T @ momentum @ bases[1], variance, step) @ bases[1].T
        for side, square in enumerate([g @ g.T, g.T @ g]):
            statistics[side] = BETA2 * statistics[side] + (1 - BETA2) * square
            if step < EVERY or step % EVERY == 0:
                order = np.argsort(-np.diag(bases[side].T @ statistics[side] @ bases[side]))
                variance = np.take(variance, order, axis=side)
                bases[side] = scipy.linalg.qr(damped(statistics[side]) @ bases[side][:, order])[0]


def klsoap(sequence):
    bases = [np.eye(size) for size in sequence[0].shape]
    momentum, variance, statistics = 0, 0, [np.zeros_like(basis) for basis in bases]
    for step, g in enumerate(sequence, 1):
        ahead = momentum = BETA1 * momentum + (1 - BETA1) * g
        for _ in range(2):
            ahead = BETA1 * ahead + (1 - BETA1) * g
        variance = BETA2 * variance + (1 - BETA2) * (bases[0].T @ g @ bases[1]) ** 2
        direction = adam_direction(bases[0].T @ ahead @ bases[1], variance, step)
        yield bases[0] @ direction @ bases[1].T * (1 - BETA1**step) / (1 - BETA1 ** (step + 2))
        inverses = []
        for basis, statistic in zip(bases, statistics, strict=True):
            values = np.diag(basis.T @ damped(statistic) @ basis) if step > 1 else np.ones(len(basis))
            inverses.append(basis * (values.mean() / values) @ basis.T)
        for side, square in enumerate([g @ inverses[1] @ g.T, g.T @ inverses[0] @ g]):
            statistics[side] = BETA2 * statistics[side] + (1 - BETA2) * square
            if step < EVERY or step % EVERY == 0:
                order = np.argsort(-np.diag(bases[side].T @ statistics[side] @ bases[side]))
                variance = np.take(variance, order, axis=side)
                bases[side] = scipy.linalg.qr(damped(statistics[side]) @ bases[side][:, order])[0]


def shampoo(sequence):
    momentum = variance = left = right = 0
    for step, g in enumerate(sequence, 1):
        momentum = BETA1 * momentum + (1 - BETA1) * g
        variance = BETA2 * variance + (1 - BETA2) * g**2
        left, right = BETA2 * left + (1 - BETA2) * g @ g.T, BETA2 * right + (1 - BETA2) * g.T @ g
        if step < EVERY or step % EVERY == 0:
            roots = [scipy.linalg.fractional_matrix_power(damped(side), -0.25).real for side in (left, right)]
        direction = roots[0] @ momentum @ roots[1]
        yield direction * np.linalg.norm(adam_direction(momentum, variance, step)) / np.linalg.norm(direction)


def muon(sequence):
    """Apply the Newton-Schulz polynomial to the singular values themselves."""
    buffer = 0
    for g in sequence:
        buffer = BETA1 * buffer + g
        u, values, vt = np.linalg.svd(g + BETA1 * buffer, full_matrices=False)
        values = values / np.linalg.norm(values)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        yield u * values @ vt * 0.2 * np.sqrt(max(g.shape))


def with_torch(make, sequence):
    weight = nn.Parameter(torch.ones(sequence[0].shape, dtype=torch.float64))
    optimizer = make([weight])
    for gradient in sequence:
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    return weight.detach().numpy()


@pytest.mark.parametrize("shape", [(6, 6), (5, 8), (8, 5)])
@pytest.mark.parametrize("reference", [klsoap, soap, shampoo, muon])
def test_against_a_plain_float64_reference(reference, shape):
    sequence = gradients(shape)
    np.testing.assert_allclose(ours(reference.__name__, sequence), descend(reference(sequence)), rtol=0, atol=1e-9)


def test_adamw_against_torch():
    sequence = gradients((5, 8))
    expected = with_torch(lambda weights: torch.optim.AdamW(weights, RATE, (BETA1, BETA2), 1e-8, DECAY), sequence)
    np.testing.assert_allclose(ours("adamw", sequence), expected, rtol=0, atol=1e-12)


def test_a_weight_does_not_run_away_while_it_gets_no_gradient():
    """As the row of a rare element does not, between the steps that have it."""
    weight, optimizer = set_up("adamw", (1, 1))
    optimizer.config = dataclasses.replace(optimizer.config, beta1=0.98, beta2=0.95)
    optimizer.decays = dict.fromkeys(optimizer.decays, 0.0)
    for step in range(1000, 2000):
        weight.grad = torch.full_like(weight, step == 1000)
        optimizer.step(step)
    assert 5 * RATE < 1 - weight.item() < 15 * RATE


def test_muon_against_torch_which_rounds_to_bf16():
    sequence = gradients((5, 8))
    options = {"momentum": BETA1, "weight_decay": DECAY, "adjust_lr_fn": "match_rms_adamw"}
    expected = with_torch(lambda weights: torch.optim.Muon(weights, RATE, **options), sequence)
    assert np.abs(ours("muon", sequence) - expected).max() < 0.05 * np.abs(expected - 1).max()


def test_soap_finds_the_eigenvectors_of_its_statistics():
    gradient = gradients((5, 5))[0]
    weight, optimizer = set_up("soap", (5, 5))
    for step in range(1, 300):
        weight.grad = torch.tensor(gradient)
        optimizer.step(step)
    basis = optimizer.state()["0.weight[0,0]/left"].values.numpy()
    np.testing.assert_allclose(np.abs(basis.T @ np.linalg.svd(gradient)[0]), np.eye(5), atol=1e-6)


@pytest.mark.parametrize("reference", [klsoap, soap, shampoo])
def test_large_matrices_are_cut_into_independent_blocks(reference):
    sequence = gradients((7, 10))
    cuts = [[np.s_[rows, columns] for columns in (np.s_[:5], np.s_[5:])] for rows in (np.s_[:4], np.s_[4:])]
    expected = np.block([[descend(reference([g[cut] for g in sequence])) for cut in row] for row in cuts])
    np.testing.assert_allclose(ours(reference.__name__, sequence, block_size=6), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("name", "decomposition"), [("soap", "qr"), ("shampoo", "eigh")])
def test_a_failed_decomposition_keeps_the_previous_preconditioner(name, decomposition, monkeypatch, caplog):
    def fail(matrix):
        raise torch.linalg.LinAlgError("did not converge")

    weight, optimizer = set_up(name, (5, 8))
    for step, gradient in enumerate(gradients((5, 8), 2 * EVERY), 1):
        if step == 2 * EVERY:
            before = optimizer.state()["0.weight[0,0]/left"].values.clone()
            monkeypatch.setattr(torch.linalg, decomposition, fail)
        weight.grad = torch.tensor(gradient)
        optimizer.step(step)
    assert torch.equal(optimizer.state()["0.weight[0,0]/left"].values, before)
    assert weight.isfinite().all()
    optimizer.report(float(optimizer.failures))
    assert "2 decompositions failed; keeping the previous preconditioner" in caplog.text
    assert not optimizer.failures


@pytest.mark.parametrize("name", ["klsoap", "soap", "shampoo", "muon", "adamw"])
def test_a_zero_gradient_only_decays(name):
    np.testing.assert_allclose(ours(name, [np.zeros((3, 4))] * 4), (1 - RATE * DECAY) ** 4)


def test_the_average_forgets_its_start_and_then_follows_its_decay():
    model = nn.Sequential(Linear(1, 1))
    nn.init.zeros_(model[0].weight)
    average = MovingAverage(Strategy(model, World()).trainable, decay=0.9)
    nn.init.ones_(model[0].weight)
    average.update(1)
    average.update(1000)
    assert float(average.state()["0.weight"].values) == pytest.approx(1 - 0.9 / 11)


def test_the_schedule_anneals_over_whichever_budget_ends_first():
    schedule = Schedule.from_config(TrainerConfig(max_epochs=10, max_steps=5000, max_time="00:01:40", warmup=0.1), 100)
    assert (schedule.steps, schedule.seconds) == (1000, 100)
    factors = [schedule.factor(step, 0) for step in range(1000)]
    assert np.argmax(factors) in (99, 100) and 0 < factors[0] < 0.01 and 0 < factors[-1] < 0.01
    assert schedule.factor(0, 55) == pytest.approx(0.5)


def test_setting_one_budget_lifts_the_default():
    assert Schedule.from_config(build_config({}).trainer, 10).steps == 400
    assert Schedule.from_config(TrainerConfig(max_steps=9999), 10).steps == 9999
    assert Schedule.from_config(TrainerConfig(max_time="60"), 10).steps == np.inf
