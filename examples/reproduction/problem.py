"""What both frameworks share: the start, the data and AdamW's settings. NumPy only."""

import numpy as np

# All spelled out, because the two frameworks' defaults differ.
BETA1, BETA2, EPS, WEIGHT_DECAY = 0.9, 0.999, 1e-8, 0.01


def initial_weights():
    rng = np.random.default_rng(0)
    return {
        "w1": rng.normal(scale=0.4, size=(8, 32)),
        "b1": np.zeros(32),
        "w2": rng.normal(scale=0.2, size=(32, 1)),
        "b2": np.zeros(1),
    }


def batch(update):
    """The data of one update. It depends on the position alone, so a resumed run sees the same."""
    x = np.random.default_rng([1, update]).normal(size=(64, 8))
    return x, np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]


def loss(weights, x, y, tanh):
    """The mean squared error of a two-layer network, on either framework's arrays."""
    hidden = tanh(x @ weights["w1"] + weights["b1"])
    return ((hidden @ weights["w2"] + weights["b2"] - y) ** 2).mean()
