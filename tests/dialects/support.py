"""What the tests of configs share."""

import warnings

import numpy as np

from lrsched import ScheduleWarning, from_config


def quietly(*arguments, **options):
    """`from_config`, for a test that is about the rates and not the warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ScheduleWarning)
        return from_config(*arguments, **options)


def assert_rates(schedule, expected, tolerance=1e-12, note=""):
    """The first updates get these rates, within `tolerance` of the largest."""
    actual = [schedule(k) for k in range(len(expected))]
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * max(expected), err_msg=str(note)
    )


def assert_run(schedule, expected, tolerance=1e-12, note=""):
    """These are all the updates of the run, and after them the schedule holds without climbing."""
    total = len(expected)
    assert schedule.total == total, note
    assert_rates(schedule, expected, tolerance, note)
    assert 0 <= schedule(total) == schedule(total + 1) == schedule(10**12) <= schedule(total - 1)
