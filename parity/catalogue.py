"""The schedules that parity checks when it is given none: every recipe, shape, edit and clock."""

import lrsched
from lrsched import Schedule, shapes


def catalogue() -> dict[str, Schedule]:
    cosine = lrsched.warmup_cosine(3e-4, total=200, warmup=10, end="10%")
    every_shape: list[shapes.ShapeLike] = [
        "geometric",
        shapes.Power(3),
        shapes.Exponential(0.5),
        shapes.Logarithmic(30),
        shapes.Tanh(-7, 3),
        shapes.Composed(shapes.Polynomial(2), "cosine"),
    ]
    in_tokens = lrsched.warmup_cosine(6e-4, total=10**13, warmup=8 * 10**9, end=6e-5)
    return {
        "constant": lrsched.constant(1e-3),
        "one update": lrsched.warmup_linear(1e-3, total=1),
        "warmup_cosine": cosine,
        "warmup_cosine, long": lrsched.warmup_cosine(3e-4, total=40_000_000, warmup=2_000),
        "warmup_linear": lrsched.warmup_linear(5e-5, total=100_000, warmup="6%"),
        "warmup_polynomial": lrsched.warmup_polynomial(1e-3, total=1_000, warmup=50, power=0.5),
        "wsd": lrsched.wsd(2e-4, total=4_720_000, warmup=2_000, decay="10%", shape="1-sqrt"),
        "inverse_sqrt": lrsched.inverse_sqrt(7e-4, warmup=4_000),
        "step_decay": lrsched.step_decay(0.1, every=41, gamma=0.97),
        "multistep": lrsched.multistep(0.1, [30, 60, 80], total=90, warmup=5),
        "exponential": lrsched.exponential(1e-2, 0.96, every=1_000, warmup=100, end=1e-6),
        "cosine_restarts": lrsched.cosine_restarts(0.05, 10, growth=2, gain=0.8, end=1e-4),
        "one_cycle": lrsched.one_cycle(1e-2, total=300),
        "cyclic": lrsched.cyclic(6e-3, up=20, down=35, start=1e-3, gain=0.99),
        "ramp shapes": lrsched.sequence(*(lrsched.ramp(1e-3, 1e-5, 40, s) for s in every_shape)),
        "arithmetic, bounds": lrsched.minimum(
            lrsched.maximum(cosine * lrsched.exponential(1, 0.99) + 1e-6, 2e-5), 2.5e-4
        ),
        "edits": lrsched.cooldown(
            lrsched.extend(lrsched.with_warmup(lrsched.shift(cosine, 10), 7), at=150, total=400),
            at=300,
            steps=50,
            shape="1-sqrt",
        ),
        "switch, repeat": lrsched.switch(
            cosine, 90, lrsched.repeat(cosine, 3, period=30, gain=0.5)
        ),
        "per_epoch": lrsched.per_epoch(lrsched.warmup_cosine(0.1, total=20, warmup=2), 13),
        "paced": lrsched.paced(in_tokens, {0: 2**20, 400: 2**21, 5_000: 2**22}),
        "table": lrsched.from_callable(lambda k: 1e-3 * (1 + k % 7) / (8 + k), total=120),
    }
