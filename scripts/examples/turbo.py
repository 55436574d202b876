"""Decode a small turbo code as an ordinary factor graph: two trellises that share their input.

Each encoder is the recursive (1, 5/7) code. Its state holds the last two feedback bits.
"""

import numpy as np

import distbp


def step(state: np.ndarray, bit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The next state, and the parity bit."""
    feedback = (bit ^ state ^ state >> 1) & 1
    return 2 * feedback + (state >> 1), feedback ^ state & 1


def parities(bits: np.ndarray) -> np.ndarray:
    state, sent = np.zeros((), int), np.empty_like(bits)
    for at, bit in enumerate(bits):
        state, sent[at] = step(state, bit)
    return sent


def decode(llr: np.ndarray, interleaver: np.ndarray) -> np.ndarray:
    """`llr` is (3, length): of the message, and of each encoder's parity bits."""
    trellis = np.zeros((4, 2, 4, 2))
    trellis[(*np.indices((4, 2)), *step(*np.indices((4, 2))))] = 1
    graph = distbp.FactorGraph()
    message, *checks = bits = graph.add_variables(llr.shape, 2)
    graph.add_unary(bits, distbp.LogTable(np.stack((llr, np.zeros(llr.shape)), axis=-1)))
    for inputs, outputs in zip((message, message[interleaver]), checks, strict=True):
        states = graph.add_variables(len(inputs) + 1, 4)
        graph.add_unary(states[0], distbp.Table([1, 0, 0, 0]))
        scopes = np.column_stack((states[:-1], inputs, states[1:], outputs))
        graph.add_factors(scopes, distbp.Table(trellis))
    result = distbp.marginals(graph, method="loopy", max_iterations=100, tolerance=1e-2)
    return result.beliefs[message].argmax(axis=-1)


def main(length: int = 500, frames: int = 10, decibels: float = 2.0) -> tuple[float, float]:
    random = np.random.default_rng(0)
    interleaver, variance = random.permutation(length), 3 / (2 * 10 ** (decibels / 10))
    raw = decoded = 0.0
    for message in random.integers(2, size=(frames, length)):
        sent = 1 - 2 * np.stack((message, parities(message), parities(message[interleaver])))
        llr = 2 / variance * (sent + random.normal(0, variance**0.5, sent.shape))
        raw += np.mean((llr[0] < 0) != message) / frames
        decoded += np.mean(decode(llr, interleaver) != message) / frames
    print(f"bit error rate at {decibels} dB: {raw:.2%} as received, {decoded:.2%} decoded")
    return raw, decoded


if __name__ == "__main__":
    main()
