import pytest


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        seeds = 30 if metafunc.config.getoption("--hypothesis-profile") == "fuzz" else 2
        marked = [pytest.param(seed, marks=pytest.mark.fuzz) for seed in range(seeds)]
        metafunc.parametrize("seed", marked)
