import gc
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parent.parent

# Read when JAX starts: it shares a GPU with torch, and sharded tests need several host devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# The tensors are tiny, and threads that spin while they wait starve the other test process.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("KERAS_BACKEND", "jax")  # Keras' own default is TensorFlow.
# Subprocesses import the checkout too, so the tests need no install step.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "fuzz", settings.get_profile("seeded"), derandomize=False, max_examples=50_000
)
settings.load_profile("seeded")


# These train, compile a great deal or start processes. Other slow tests carry the mark themselves.
SLOW = (
    "tests/trainers/",
    "tests/parity/",
    "tests/port/test_from_optax.py",
    "tests/port/test_pairing.py",
    "tests/port/test_same_weights.py",
    "tests/port/test_saved.py",
    "tests/backends/test_optax_platforms.py",
    "tests/backends/test_torch_histories.py",
    "tests/dialects/test_keras.py",
    "tests/dialects/test_shell_against_bash.py",
    "tests/analysis/test_audit_random.py",
    "tests/analysis/test_recover_random.py",
    "tests/analysis/test_audit_real_runs.py",
    "tests/analysis/test_reproduction.py",
    "tests/test_docs.py::test_code_blocks",
    "tests/test_docs.py::test_scripts",
)


def pytest_itemcollected(item):
    if item.nodeid.startswith(SLOW):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # The frameworks hold millions of objects, and each full collection would walk them all.
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "gpu"], help="gpu: fail, not skip, without one")


def _missing_gpu():
    from lrsched import ScheduleError
    from lrsched.parity.devices import find_devices

    try:
        find_devices("gpu")
    except ScheduleError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _missing_gpu()):
        (pytest.fail if item.config.getoption("--device") == "gpu" else pytest.skip)(reason)


@pytest.fixture(
    params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cpu", "gpu")]
)
def device(request):
    return request.param


@pytest.fixture
def cuda_features(device, monkeypatch):
    """Capturable optimizers and CUDA graphs: the real ones on a GPU, and stand-ins on the CPU."""
    if device == "cpu":
        from tests.fake_cuda import install

        install(monkeypatch)


@pytest.fixture
def x64():
    import jax

    with jax.enable_x64(True):
        yield


@pytest.fixture
def cli(capsys):
    """Run the command line in this process: `cli("show", path)` has `.code`, `.out`, `.err`."""
    from lrsched.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code or 0, out=out, err=err)

    return run


@pytest.fixture
def python():
    """Run a new interpreter with these arguments, and return what it printed."""

    def run(*arguments, code=0, env=None, cwd=None):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=600,
            env={**os.environ, **(env or {})},
            cwd=cwd,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run
