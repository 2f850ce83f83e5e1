import math
import os

import numpy as np
import pytest

from tests.conftest import ROOT
from tests.trainers.jobs import launch

DECAY = [0.3 * (1 + math.cos(math.pi * k / 6)) / 2 for k in range(6)]
RATES = np.float32([0.01, 0.155, *DECAY]).tolist()


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_fit_accumulation_and_loading_in_a_new_process(tmp_path, backend):
    [result] = launch("keras_job.py", tmp_path, "train", env={"KERAS_BACKEND": backend})
    assert (result.pop("before saving"), result.pop("shown")) == (RATES[:3], RATES[3])
    assert ["through other code" in error for error in result.pop("refused")] == [True, True]
    assert result == dict.fromkeys(["plain", "scaled", "compiled", "called", "wrapped"], RATES)
    [result] = launch("keras_job.py", tmp_path, "load", env={"KERAS_BACKEND": backend})
    assert result == {"resumed": RATES[3:]}


@pytest.mark.parametrize("backend", ["numpy", pytest.param("tensorflow", marks=pytest.mark.peers)])
def test_another_back_end_is_refused(python, backend):
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / ".venv/tensorflow")])
    code = "import lrsched; lrsched.to_keras(lrsched.constant(1))"
    env = {"KERAS_BACKEND": backend} | ({"PYTHONPATH": path} if backend == "tensorflow" else {})
    error = python("-c", code, code=1, env=env).stderr.splitlines()[-1]
    assert f"does not run on Keras' {backend} back end" in error
    assert "KERAS_BACKEND to jax or torch" in error
