"""SE(2) and SE(3) in kernels. A state is (x, y, cos, sin) or (x, y, z, qx, qy, qz, qw).

A tangent vector has the translation first, and perturbs in the body frame: X Exp(delta).
"""

import math

import numpy as np

from distbp.jit import inline

Vec = tuple[float, float, float]
Pose = tuple[Vec, Vec, float]  # the translation, and the quaternion's vector and scalar parts


@inline
def cross(a: Vec, b: Vec) -> Vec:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inline
def dot(a: Vec, b: Vec) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def scale(s: float, a: Vec) -> Vec:
    return s * a[0], s * a[1], s * a[2]


@inline
def add(a: Vec, s: float, b: Vec) -> Vec:
    """a + s b"""
    return a[0] + s * b[0], a[1] + s * b[1], a[2] + s * b[2]


@inline
def axis(k: int) -> Vec:
    return 1.0 * (k == 0), 1.0 * (k == 1), 1.0 * (k == 2)


@inline
def load(states: np.ndarray, row: int) -> Pose:
    s = states[row]
    return (s[0], s[1], s[2]), (s[3], s[4], s[5]), s[6]


@inline
def store(states: np.ndarray, row: int, pose: Pose) -> None:
    (t, v, w), s = pose, states[row]
    unit = 1 / math.sqrt(dot(v, v) + w * w)
    s[0], s[1], s[2] = t
    s[3], s[4], s[5], s[6] = v[0] * unit, v[1] * unit, v[2] * unit, w * unit


@inline
def rotate(v: Vec, w: float, p: Vec) -> Vec:
    """With -w, the inverse rotation."""
    turned = cross(v, p)
    return add(add(p, 2 * w, turned), 2.0, cross(v, turned))


@inline
def compose(a: Pose, b: Pose) -> Pose:
    vector = add(add(cross(a[1], b[1]), a[2], b[1]), b[2], a[1])
    return add(a[0], 1.0, rotate(a[1], a[2], b[0])), vector, a[2] * b[2] - dot(a[1], b[1])


@inline
def between(a: Pose, b: Pose) -> Pose:
    """a^-1 b"""
    return compose(((0.0, 0.0, 0.0), a[1], -a[2]), (add(b[0], -1.0, a[0]), b[1], b[2]))


@inline
def coefficients(angle: float, cotangent: float) -> tuple[float, float]:
    """c in the inverse Jacobian I + hat / 2 + c hat^2, and c' / angle; given cot(angle / 2)."""
    square = angle * angle
    if square < 0.01:  # the closed form would lose 3 digits; the series leaves out 2e-16
        c = 1 / 12 + square * (1 / 720 + square * (1 / 30240 + square / 1209600))
        return c, 1 / 360 + square * (1 / 7560 + square / 201600)
    c = (1 - angle / 2 * cotangent) / square
    return c, ((1 + cotangent**2) / 4 - cotangent / (2 * angle) - 2 * c) / square


@inline
def hat_series(phi: Vec, half: float, c: float, p: Vec) -> Vec:
    """(I + half hat(phi) + c hat(phi)^2) p"""
    turned = cross(phi, p)
    return add(add(p, half, turned), c, cross(phi, turned))


@inline
def log(pose: Pose) -> tuple[Vec, Vec, float, float]:
    """The tangent (rho, phi), and `coefficients` of its angle."""
    t, v, w = pose
    sine = math.sqrt(dot(v, v))
    angle = 2 * math.atan2(sine, abs(w))
    phi = scale(math.copysign(angle / sine if sine > 0 else 2.0, w), v)
    c, slope = coefficients(angle, abs(w) / sine)
    return hat_series(phi, -0.5, c, t), phi, c, slope


@inline
def exp(rho: Vec, phi: Vec) -> Pose:
    square = dot(phi, phi)
    angle = math.sqrt(square)
    sinc, cosine = math.sin(angle / 2) / angle if angle > 0 else 0.5, math.cos(angle / 2)
    # At the switch, the closed form and the series each have an error of about 1e-12.
    c = (1 - 2 * sinc * cosine) / square if square > 1e-4 else 1 / 6 - square / 120
    return hat_series(phi, 2 * sinc * sinc, c, rho), scale(sinc, phi), cosine


@inline
def inverse_jacobian(rho: Vec, phi: Vec, c: float, slope: float, u: Vec, w: Vec) -> tuple[Vec, Vec]:
    """The inverse right Jacobian at (rho, phi), times the tangent (u, w).

    Its corner block is the derivative of the rotation block along rho.
    """
    turned, moved = cross(phi, w), cross(rho, w)
    corner = add(scale(0.5, moved), c, add(cross(phi, moved), 1.0, cross(rho, turned)))
    corner = add(corner, slope * dot(phi, rho), cross(phi, turned))
    return add(hat_series(phi, 0.5, c, u), 1.0, corner), hat_series(phi, 0.5, c, w)


# In the plane, a translation and a rotation are complex numbers.


@inline
def load_planar(states: np.ndarray, row: int) -> tuple[complex, complex]:
    return complex(states[row, 0], states[row, 1]), complex(states[row, 2], states[row, 3])


@inline
def store_planar(states: np.ndarray, row: int, t: complex, r: complex) -> None:
    unit = 1 / math.sqrt(r.real**2 + r.imag**2)
    states[row, 0], states[row, 1] = t.real, t.imag
    states[row, 2], states[row, 3] = r.real * unit, r.imag * unit
