"""Filtering and smoothing, against the textbook recursions and exact arithmetic."""

import contextlib
from fractions import Fraction

import numpy as np
import pytest

import distbp
from distbp import gaussian

EYE = np.eye(2)


def rational_smoother(f, g, h, v, root, y):
    """Conditioning in exact arithmetic, on states that are linear in unit noises."""
    exact = np.vectorize(Fraction, [object])
    f, g, h, v, root = map(exact, (f, g, h, v, root))
    steps, size, outputs = len(y), len(f), len(h)
    noises = exact(np.eye(steps * (size + outputs))).reshape(steps, size + outputs, -1)
    states = [root @ noises[0, :size]]
    for noise in noises[1:]:
        states.append(f @ states[-1] + g @ noise[:size])
    mean, covariance = 0 * noises[0, 0], exact(np.eye(noises.shape[2]))
    for state, noise, row in zip(states, noises, y, strict=True):
        for line, value in zip(h @ state + v @ noise[size:], row, strict=True):
            if not np.isnan(value) and (variance := line @ (gain := covariance @ line)):
                mean = mean + gain * (Fraction(value) - line @ mean) / variance
                covariance = covariance - np.outer(gain, gain) / variance
    found = [(state @ mean, state @ covariance @ state.T) for state in states]
    return [np.array(part, float) for part in zip(*found, strict=True)]


@pytest.mark.parametrize("seed", [*range(30), 109])
def test_kalman_with_singular_noises_vague_priors_and_mixed_units(seed):
    random = np.random.default_rng(seed)
    units, steps = 2.0 ** random.integers(-25, 25, (3, 1)), 5
    f, h = (
        random.integers(-2, 3, (3, 3)) * units / units.T,
        random.integers(-2, 3, (2, 3)) / units.T,
    )
    g, root, v = (random.integers(-2, 3, (n, n)) * (random.random(n) < 0.6) for n in (3, 3, 2))
    g, root = g * units, root * units * 2.0 ** (20 * (seed % 2))
    state, y = root @ random.integers(-3, 4, 3), np.empty((steps, 2))
    for row in y:
        row[:] = h @ state + v @ random.integers(-3, 4, 2)
        state = f @ state + g @ random.integers(-3, 4, 3)
    y[random.random(y.shape) < 0.2] = np.nan
    found = gaussian.StateSpace(f, g @ g.T, h, v @ v.T, np.zeros(3), root @ root.T).smooth(y)
    means, covariances = rational_smoother(f, g, h, v * 1.0, root, y)
    np.testing.assert_allclose(found.means / units.T, means / units.T, rtol=1e-6, atol=1e-5)
    area = units * units.T
    np.testing.assert_allclose(found.covariances / area, covariances / area, rtol=1e-6, atol=1e-5)


def test_kalman_without_noise_is_a_line_fit_far_from_the_origin():
    t = np.arange(20_000)
    y = 5e6 + 0.01 * np.random.default_rng(0).normal(size=len(t)) + t
    model = [[[1, 1], [0, 1]], np.zeros((2, 2)), [[1, 0]], 1e-4, [0, 0], 1e20 * np.eye(2)]
    found, design = gaussian.StateSpace(*model).smooth(y), np.stack((t * 0 + 1.0, t), axis=1)
    np.testing.assert_allclose(
        found.means[:, 0], np.polyval(np.polyfit(t, y, 1), t), atol=1e-6, rtol=0
    )
    expected = 1e-4 * np.linalg.inv(design.T @ design)
    np.testing.assert_allclose(found.covariances[0], expected, rtol=1e-6)
    model[3], model[5] = 0.0, np.eye(2)
    with pytest.raises(distbp.InputError, match="observation 2 has no noise, and contradicts"):
        gaussian.StateSpace(*model).filter([1, 2, 4])


@pytest.mark.parametrize("steps", [1, 2, 40])
def test_kalman_against_the_textbook_recursions(steps):
    random = np.random.default_rng(0)
    f, q = np.array([[1, 0.5], [0, 1]]), np.outer([0.125, 0.5], [0.125, 0.5])  # a singular noise
    h, r, y = (
        np.array([[1, 0], [1, 1.0]]),
        np.array([[1, 0.3], [0.3, 2]]),
        random.normal(size=(steps, 2)),
    )
    y[random.random(y.shape) < 0.3] = np.nan
    mean, covariance, filtered = np.ones(2), 3 * np.eye(2), []
    model = gaussian.StateSpace(f, q, h, r, mean, covariance)
    for row in y:
        seen = ~np.isnan(row)
        gain = (
            covariance
            @ h[seen].T
            @ np.linalg.inv(h[seen] @ covariance @ h[seen].T + r[seen][:, seen])
        )
        filtered.append(
            (mean + gain @ (row - h @ mean)[seen], covariance - gain @ h[seen] @ covariance)
        )
        mean, covariance = f @ filtered[-1][0], f @ filtered[-1][1] @ f.T + q
    smoothed = filtered[-1:]
    for mean, covariance in filtered[-2::-1]:
        ahead = f @ covariance @ f.T + q
        gain, later = covariance @ f.T @ np.linalg.inv(ahead), smoothed[0]
        smoothed.insert(
            0,
            (mean + gain @ (later[0] - f @ mean), covariance + gain @ (later[1] - ahead) @ gain.T),
        )
    for found, expected in ((model.filter(y), filtered), (model.smooth(y), smoothed)):
        for ours, theirs in zip(found, zip(*expected, strict=True), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-7)


def test_a_wide_variance_hides_no_later_observation():
    y = np.array([1.0, 2, 3, 4])
    np.testing.assert_allclose(gaussian.StateSpace(1, 1, 1, 0, [0], 1e30).smooth(y).means[:, 0], y)
    growing = gaussian.StateSpace(1.1, 1, 1, 0, [0], 1).filter(np.append([np.nan] * 320, y))
    np.testing.assert_allclose(growing.means[-4:, 0], y)
    trend = gaussian.StateSpace([[1, 1], [0, 1]], np.diag([0, 1]), [[1, 0]], 0, [0, 0], 1e30 * EYE)
    np.testing.assert_allclose(trend.smooth(y**2).means[:3], [[1, 3], [4, 5], [9, 7]])
    beside = gaussian.StateSpace(EYE, EYE, EYE, np.diag([1, 0]), [0, 0], 1e30 * EYE)
    found = beside.filter(np.column_stack((y, y * np.nan)))
    np.testing.assert_allclose(found.means[:, 0], [1, 5 / 3, 5 / 2, 24 / 7])
    with pytest.raises(distbp.InputError, match="contradicts"):
        gaussian.StateSpace(1, 0, 1, 0, [0], 1e16).smooth([1, 2])


@pytest.mark.slow
def test_a_prior_too_vague_for_a_float_is_refused_or_right():
    assert sum(map(is_answered, range(40))) >= 25


def is_answered(seed):
    random = np.random.default_rng(seed)
    f, h = random.integers(-2, 3, (2, 2, 2)) / 2
    g, v = random.integers(-2, 3, (2, 2, 2)) * (random.random((2, 1, 2)) < 0.6) * 1.0
    state, y, root = random.integers(-3, 4, 2), np.empty((4, 2)), 2.0**50 * EYE
    for row in y:
        row[:] = h @ state + v @ random.integers(-3, 4, 2)
        state = f @ state + g @ random.integers(-3, 4, 2)
    y[random.random(y.shape) < 0.2] = np.nan
    means, covariances = rational_smoother(f, g, h, v, root, y)
    with contextlib.suppress(distbp.InputError):
        found = gaussian.StateSpace(f, g @ g.T, h, v @ v.T, [0, 0], root @ root).smooth(y)
        deviations = np.sqrt(np.einsum("tii->ti", covariances))
        assert (np.abs(found.means - means) <= 2e-3 * deviations + 1e-6).all()
        return True
    return False


@pytest.mark.parametrize("seed", [101, 206, 408, 457, 721, 769, 805])
def test_deviations_beside_a_very_vague_prior_are_refused_or_right(seed):
    random, size, outputs = np.random.default_rng(seed), 2 + seed % 2, 1 + seed // 2 % 2
    f, h = (random.integers(-2, 3, (rows, size)) / 2 for rows in (size, outputs))
    g, v = random.integers(-2, 3, (size, size)) * (random.random(size) < 0.6) * 1.0, np.eye(outputs)
    if seed // 4 % 3 == 0:
        v = random.integers(-2, 3, v.shape) * (random.random(outputs) < 0.6) * 1.0
    root = np.diag(2.0 ** (random.choice([30, 40, 44, 50, 60, 100]) * (random.random(size) < 0.8)))
    state, y = random.integers(-3, 4, size), np.empty((4, outputs))
    for row in y:
        row[:] = h @ state + v @ random.integers(-3, 4, outputs)
        state = f @ state + g @ random.integers(-3, 4, size)
    y[random.random(y.shape) < 0.2] = np.nan
    wanted = np.sqrt(np.einsum("tii->ti", rational_smoother(f, g, h, v, root, y)[1]))
    with contextlib.suppress(distbp.InputError):
        found = gaussian.StateSpace(f, g @ g.T, h, v @ v.T, np.zeros(size), root @ root).smooth(y)
        np.testing.assert_allclose(
            np.einsum("tii->ti", found.covariances) ** 0.5, wanted, 2e-3, 1e-6
        )


def test_masked_observations_are_missing():
    y = np.ma.array([1, -999.0, 1], mask=[0, 1, 0])
    found = gaussian.StateSpace(1, 1, 1, 1, [0], 1).filter(y)
    np.testing.assert_allclose(found.means[:, 0], [1 / 2, 1 / 2, 6 / 7])
    assert y.data[1] == -999


@pytest.mark.parametrize("prior", [1e6, 1e14, 1e20])
def test_redundant_exact_sensors_must_agree_to_five_digits(prior):
    metres = 1 + np.random.default_rng(0).normal(scale=0.1, size=30).cumsum()
    model = gaussian.StateSpace(1, 0.01, [[1], [1 / 0.3048]], 0 * EYE, [0], prior)
    y = np.column_stack((metres, metres / 0.3048)).round(6)
    np.testing.assert_allclose(model.smooth(y).means[:, 0], metres, atol=1e-6, rtol=0)
    y[20, 1] += 1
    with pytest.raises(distbp.InputError, match="observation 20 "):
        model.smooth(y)
