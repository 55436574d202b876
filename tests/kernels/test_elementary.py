import numba
import numpy as np
import pytest

from distbp.kernels import simd
from distbp.kernels.elementary import exp, log


@numba.njit
def both(form, x, exps, logs):
    for at in range(0, len(x), form.lanes):
        simd.store(exps, at, exp(form, simd.load(form, x, at)))
        simd.store(logs, at, log(form, simd.load(form, exps, at)))


@pytest.mark.parametrize(("bits", "reach"), [(32, 85), (64, 700)])
def test_exp_and_log_agree_with_numpy(bits, reach):
    form = simd.Format(bits, 8)
    x = np.concatenate((np.linspace(-reach, reach, 4000), np.linspace(-1, 1, 4000))).astype(
        form.dtype
    )
    x[0] = -np.inf
    exps, logs = np.empty_like(x), np.empty_like(x)
    both(form, x, exps, logs)
    assert (exps[0], logs[0]) == (0, -np.inf)
    ulps = 4 * np.finfo(form.dtype).eps
    np.testing.assert_allclose(exps[1:], np.exp(x[1:].astype(float)), rtol=ulps)
    np.testing.assert_allclose(logs[1:], np.log(exps[1:].astype(float)), rtol=ulps)
