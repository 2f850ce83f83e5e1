"""torch's update rules in Optax, and the hand-over of a run between the two.

Equal rates do not give equal weights: an optimizer of the same name has other defaults in Optax,
and often another formula. A `Twin` reads a live torch optimizer (`groups`, `schedulers`), builds
the Optax transformation that does the same (`rules`, `transformation`), and moves the weights and
the state in either direction (`twin`, `layout`).
"""

from lrsched.errors import require

require("torch", "torch")
require("jax", "jax")
require("optax", "jax")

from lrsched.port.twin import Twin  # noqa: E402

__all__ = ["Twin"]
