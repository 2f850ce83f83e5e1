"""keras_job.py FOLDER train|load: `fit` under SGD, whose steps show the rates that it applied."""

import pickle
import sys
import warnings

import keras
import numpy as np

import lrsched
from tests.trainers.jobs import report

warnings.simplefilter("error", lrsched.ScheduleWarning)
folder, mode = sys.argv[1:]
S = lrsched.warmup_cosine(0.3, total=8, warmup=2, start=0.01)


def rates(model, batches):
    """The weight's gradient is 1 and it is put back to 0, so it moves by the very rate."""
    seen = []

    def record(*_):
        # Under JAX, fit keeps the weights to itself until it is asked.
        getattr(model, "jax_state_sync", lambda: None)()
        seen.append(-float(model.get_weights()[0].item()))
        model.set_weights([np.zeros((1, 1))])

    ones = np.ones((batches, 1), "float32")
    callback = keras.callbacks.LambdaCallback(on_epoch_end=record)
    options = {"batch_size": 1, "epochs": batches, "steps_per_epoch": 1, "verbose": 0}
    model.fit(((ones[:1], ones[:1]) for _ in range(99)), callbacks=[callback], **options)
    return [rate for rate in seen if rate]


@keras.saving.register_keras_serializable("tests")
def output(_, prediction):
    return prediction


def build(wrap=lambda optimizer: optimizer, jit_compile="auto", rate=None, **options):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([1]), layer])
    optimizer = wrap(keras.optimizers.SGD(rate or lrsched.to_keras(S), **options))
    model.compile(optimizer, output, jit_compile=jit_compile)
    return model


if mode == "load":
    import lrsched.backends.keras

    report({"resumed": rates(keras.models.load_model(f"{folder}/model.keras"), 10)})
else:
    accumulating = build(gradient_accumulation_steps=2)
    result = {
        "plain": rates(build(), 8),
        "before saving": rates(accumulating, 6),
        "shown": float(accumulating.optimizer.learning_rate),
        "scaled": rates(
            build(keras.optimizers.LossScaleOptimizer, gradient_accumulation_steps=2), 16
        ),
        "compiled": rates(build(jit_compile=True, gradient_accumulation_steps=2), 16),
        "called": np.asarray(pickle.loads(pickle.dumps(lrsched.to_keras(S)))(range(8))).tolist(),
    }
    inner, result["refused"] = lrsched.to_keras(S), []
    wrapper = type("Wrapper", (type(inner).__base__,), {"__call__": lambda _, k: inner(k + 0)})
    for jit_compile in (False, True):
        try:
            rates(build(jit_compile=jit_compile, rate=wrapper(), gradient_accumulation_steps=2), 2)
        except lrsched.ScheduleError as error:
            result["refused"].append(str(error))
    result["wrapped"] = rates(build(rate=wrapper()), 8)
    accumulating.save(f"{folder}/model.keras")
    report(result)
