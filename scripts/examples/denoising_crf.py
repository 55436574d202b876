"""Learn a conditional random field that cleans noisy drawings, and apply it to new ones."""

import numpy as np
from scipy import ndimage

import distbp
from distbp import learn


def drawing(random: np.random.Generator, side: int = 32) -> tuple[np.ndarray, np.ndarray]:
    """Black and white blobs, and a noisy grey picture of them."""
    clean = ndimage.gaussian_filter(random.normal(size=(side, side)), 2.5) > 0
    return clean, 2.0 * clean - 1 + random.normal(0, 1.2, clean.shape)


def model_of(noisy: np.ndarray) -> learn.LogLinear:
    graph = distbp.FactorGraph()
    x, model = graph.add_variables(noisy.shape, 2), learn.LogLinear(graph)
    inputs = np.stack((noisy, np.ones(noisy.shape)), axis=-1)
    model.add_features(x[..., None], "pixel", [[0], [1]], inputs)
    model.add_features(distbp.grid_edges(x), "agreement", np.eye(2)[..., None])
    return model


def error_rate(weights: dict, pictures: list[tuple[np.ndarray, np.ndarray]]) -> float:
    wrong = []
    for clean, noisy in pictures:
        beliefs = distbp.marginals(model_of(noisy).weighted(weights)).beliefs[:]
        wrong.append((beliefs[:, 1] > 0.5) != clean.ravel())
    return float(np.mean(wrong))


def main() -> tuple[float, float]:
    random = np.random.default_rng(0)
    training, unseen = ([drawing(random) for _ in range(10)] for _ in range(2))
    start = {"pixel": [[1.0], [0.0]], "agreement": [0.0]}  # a plain threshold
    models = [model_of(noisy) for _, noisy in training]
    found = learn.fit(models, [clean for clean, _ in training], weights=start)
    before, after = error_rate(start, unseen), error_rate(found.model, unseen)
    print(found)
    print(f"wrong pixels in unseen pictures: {before:.1%} before, {after:.1%} after")
    return before, after


if __name__ == "__main__":
    main()
