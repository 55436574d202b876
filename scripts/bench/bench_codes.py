"""LDPC decoding against the ldpc package, on a binary symmetric channel."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import DATA, Row, fastest, goal, measure, times

# The file, a flip probability at which both rules correct most frames, and the frames of a batch.
CODES = {
    "WiMAX (576, 288)": ("WIMAX_288_576.alist", 0.06, 4096),
    "MacKay (8000, 4000)": ("MACKAY_4000_8000.alist", 0.065, 512),
    "DVB-S2 (64800, 32400)": ("DVB-S2_64800x32400.alist.gz", 0.07, 128),
}
LIMIT, NORMALISATION, SINGLES = 50, 0.8, 8


def ours(name: str, rule: str, frames: str) -> dict:
    from scipy import sparse

    from distbp import ldpc

    file, flip, count = CODES[name]
    code, random = ldpc.read(DATA / "discrete/ldpc/matrices" / file), np.random.default_rng(0)
    words = code.encode(random.integers(2, size=(count, code.k)))
    received = words ^ (random.random(words.shape) < flip)
    np.savez(frames, words=words, received=received)
    sparse.save_npz(frames + ".matrix", code.matrix)

    def decode(bits: np.ndarray) -> np.ndarray:
        ratio = np.float32(np.log(1 / flip - 1))
        return code.decode(ratio - 2 * ratio * bits, rule, LIMIT).bits

    seconds, bits = fastest(lambda: decode(received))
    single = fastest(lambda: list(map(decode, received[:SINGLES])))[0] / SINGLES
    return {"batch": seconds / count, "single": single, "failed": int((bits != words).any(1).sum())}


def theirs(name: str, rule: str, schedule: str, frames: str) -> dict:
    import ldpc
    from scipy import sparse

    decoder = ldpc.BpDecoder(
        sparse.csr_matrix(sparse.load_npz(frames + ".matrix.npz")),
        error_rate=CODES[name][1],
        max_iter=LIMIT,
        bp_method={"sum-product": "product_sum", "min-sum": "minimum_sum"}[rule],
        ms_scaling_factor=NORMALISATION,
        schedule=schedule,
        input_vector_type="received_vector",
    )
    words, received = (np.load(frames)[key] for key in ("words", "received"))
    seconds, bits = fastest(lambda: [decoder.decode(frame).copy() for frame in received], 1)
    single = fastest(lambda: list(map(decoder.decode, received[:SINGLES])), 2)[0] / SINGLES
    failed = int((np.array(bits) != words).any(axis=1).sum())
    return {"batch": seconds / len(words), "single": single, "failed": failed}


def decoding() -> Iterator[Row]:
    for name, (_, _, count) in CODES.items():
        for rule in ("sum-product", "min-sum"):
            with tempfile.TemporaryDirectory() as folder:
                frames = str(Path(folder, "frames.npz"))
                mine = measure(ours, name, rule, frames)
                both = [
                    measure(theirs, name, rule, schedule, frames, peer="peers")
                    for schedule in ("parallel", "serial")
                ]
            peer = min(both, key=lambda side: side["batch"])
            cells = [
                f"{1 / side['batch']:,.0f} frames/s, {1 / side['single']:,.0f} singly "
                f"({side['failed']} of {count:,} wrong)"
                for side in (mine, peer)
            ]
            batch, single = (peer[key] / mine[key] for key in ("batch", "single"))
            met = batch >= 20 and single >= 2 and mine["failed"] <= peer["failed"]
            result = f"{times(batch)}, singly {times(single)}"
            yield Row(
                f"{name}, {rule}", cells[0], f"ldpc: {cells[1]}", result, goal(met, "20x, 2x")
            )


CASES = (decoding,)
