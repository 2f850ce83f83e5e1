"""Checkpoints hold a twin's state by these paths, so they stay as they are."""

import jax
import torch

from lrsched.port import Twin


def test_the_paths_of_a_twins_state():
    weight = torch.ones(2, requires_grad=True)
    _, state = Twin({"w": weight}, torch.optim.AdamW([weight])).to_jax()
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)] == [
        ".schedule.count",
        ".cohorts[0].steps",
        ".cohorts[0].slots['w']['exp_avg']",
        ".cohorts[0].slots['w']['exp_avg_sq']",
    ]
