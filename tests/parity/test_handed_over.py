"""The check of AdamW's weights catches each thing that a hand-over could forget."""

import jax
import pytest

import lrsched
from lrsched.backends.optax import seek
from lrsched.parity import check, handed_over
from lrsched.parity.devices import find_devices
from lrsched.port import Twin
from tests.parity.support import S, first_differences


def zeroed(field):
    def spoil(state):
        if not hasattr(state, "cohorts"):  # Optax's own.
            adam = state[1][0]
            return (state[0], (adam._replace(count=0 * adam.count), *state[1][1:]))
        [cohort] = state.cohorts
        nothing = jax.tree.map(jax.numpy.zeros_like, getattr(cohort, field))
        return state._replace(cohorts=(cohort._replace(**{field: nothing}),))

    return spoil


def forgetful(spoil, on_the_way_back):
    class Forgetful(Twin):
        def to_jax(self):
            params, state = super().to_jax()
            return params, state if on_the_way_back else spoil(state)

        def to_torch(self, params, state):
            super().to_torch(params, spoil(state) if on_the_way_back else state)

    return Forgetful


@pytest.mark.parametrize(
    ("spoil", "on_the_way_back", "scale"),
    [
        (zeroed("steps"), False, 1),
        (zeroed("slots"), True, 1e-30),
        (lambda state: seek(state, 49), True, 1e30),
    ],
    ids=["the count", "the moments", "the position"],
)
def test_what_is_forgotten(device, monkeypatch, spoil, on_the_way_back, scale):
    devices = find_devices(device)
    with jax.default_device(devices.jax):
        assert handed_over.first_difference(S * scale, devices.torch, 40, "torch", "optax") is None
        monkeypatch.setattr(handed_over, "Twin", forgetful(spoil, on_the_way_back))
        found = handed_over.first_difference(S * scale, devices.torch, 40, "torch", "optax")
    assert found.update == (48 if on_the_way_back else 44)


def test_the_report_names_the_update(monkeypatch):
    monkeypatch.setattr(handed_over, "Twin", forgetful(zeroed("steps"), False))
    report = check(lrsched.constant(0.1, 20))
    assert first_differences(report) == {
        ("weights", "torch to optax and back"): 8,
        ("weights", "optax to torch and back"): 12,
    }
    assert "update 8 left a weight at" in str(report.failures[0])
