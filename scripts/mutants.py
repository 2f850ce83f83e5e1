"""Plant one fault at a time in a copy of the source, and check that the tests notice."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.check_wheel import ROOT

VALUES, TORCH, OPTAX = (
    "tests/core/test_values.py",
    "tests/backends/test_torch_",
    "tests/backends/test_optax_",
)
CLOCK, HOOKS = "backends/torch/clock.py", "backends/torch/hooks.py"

# What is wrong: the file, its right text, the wrong text, and the tests that must fail.
FAULTS = {
    "Nesterov's momentum is corrected one update late": (
        "lrsched/port/steps.py",
        "b1 ** (at.t + 1)",
        "b1**at.t",
        "tests/port/test_from_optax.py::test_a_chain_and_its_class_in_torch[a rate that waits]",
    ),
    "Adam's count stays in torch": (
        "lrsched/port/pairing.py",
        "counts.setdefault(place, steps) != steps",
        "False",
        "tests/port/test_pairing.py::test_the_state_has_the_models_layout",
    ),
    "a twin's file drops the cuts": (
        "lrsched/port/saved.py",
        "Steering().rescaled(saved.multiplier)",
        "Steering()",
        "tests/port/test_saved.py::test_the_file_holds_the_cool_down_and_the_cut",
    ),
    "a plateau is cut one evaluation early": (
        "lrsched/steering.py",
        "bad > rule.patience",
        "bad >= rule.patience",
        "tests/backends/test_steering.py",
    ),
    "a restart forgets a cool-down": (
        "lrsched/run/cooldowns.py",
        "return bool(self.cooldowns) and",
        "return False and",
        "tests/backends/test_steering.py",
    ),
    "schedule-free counts from 0": (
        "backends/optax/opt_state.py",
        "first=1, ",
        "",
        "tests/backends/test_optax_optimizers.py",
    ),
    "last_epoch is taken for the position": (
        "backends/torch/from_recipe.py",
        'scalars.whole("last_epoch", last_epoch) + 1',
        'scalars.whole("last_epoch", last_epoch)',
        "tests/backends/test_get_scheduler.py",
    ),
    "Lightning's max_steps is taken for updates": (
        "lrsched/integrations/lightning_length.py",
        "(max_steps - trainer.global_step) / len(trainer.optimizers)",
        "max_steps - trainer.global_step",
        "tests/trainers/test_attach_lightning.py",
    ),
    "a resumed branch begins its cool-down again": (
        "lrsched/integrations/branching.py",
        "if self._goes_on(new, saved):",
        "if False:",
        "tests/trainers/test_branching.py",
    ),
    "a checkpoint's base rates hide new ones": (
        "lrsched/integrations/lightning_hooks.py",
        "self._built if restored else None",
        "None",
        "tests/trainers/test_attach_lightning.py",
    ),
    "Keras' batches are taken for updates": (
        "backends/keras.py",
        "value // accumulation",
        "value",
        "tests/trainers/test_keras.py",
    ),
    "the remainder is 1 minus the progress": (
        "lrsched/ir/formulas.py",
        "left = (real(last - k) + lag) / length",
        "left = 1 - done",
        VALUES,
    ),
    "1-sqrt cancels": (
        "lrsched/shapes.py",
        "left / (1.0 + ops.sqrt(done))",
        "1.0 - ops.sqrt(done)",
        VALUES,
    ),
    "a boundary belongs to the earlier part": (
        "lrsched/ir/terms.py",
        "bisect_right(boundaries, k)",
        "bisect_right(boundaries, k - 1)",
        VALUES,
    ),
    "stairs drop late": (
        "lrsched/ir/formulas.py",
        "quotient(scale * k + shift,",
        "quotient(abs(scale * k + shift - 1),",
        VALUES,
    ),
    "tokens count the current batch": (
        "lrsched/ir/lowering.py",
        "mapped(size, consumed)",
        "mapped(size, consumed + size)",
        VALUES,
    ),
    "JAX computes in float32": (
        "backends/optax/compiled.py",
        "OneExpression, np.float64",
        "OneExpression, np.float32",
        OPTAX + "values.py",
    ),
    "a TPU computes a short schedule in float32": (
        "backends/optax/compiled.py",
        "length <= MAX_AUTO_TABLE",
        "length < MAX_AUTO_TABLE",
        OPTAX + "platforms.py",
    ),
    "a GPU drops the last update of a piece": (
        "backends/optax/one_kernel.py",
        "lax.le(k, lasts)",
        "lax.lt(k, lasts)",
        OPTAX + "platforms.py",
    ),
    "a CPU finds a short schedule's piece late": (
        "backends/optax/one_kernel.py",
        "lax.lt(k, self._integer(start))",
        "lax.le(k, self._integer(start))",
        OPTAX + "values.py",
    ),
    "a trace steers in float32": (
        "backends/optax/traced_steering.py",
        '"cpu": double',
        '"cpu": single',
        OPTAX + "steered.py",
    ),
    "a 32-bit clock wraps": (
        "lrsched/ir/bounds.py",
        "scale * last, scale * last + shift)",
        "scale * last)",
        OPTAX + "platforms.py",
    ),
    "any one ulp is a tie": (
        "parity/resolution.py",
        "_TIE_ULPS = 4",
        "_TIE_ULPS = 2**29",
        "tests/parity/test_ties.py",
    ),
    "JAX finds the piece late": (
        "backends/optax/evaluator.py",
        "lax.ge(k, start)",
        "lax.gt(k, start)",
        OPTAX + "values.py",
    ),
    "surplus calls advance": (
        CLOCK,
        "self.counts_calls or not self.has_seen_updates",
        "1",
        TORCH + "clock.py",
    ),
    "early calls are not taken back": (
        CLOCK,
        "self.position -= self.provisional",
        "pass",
        TORCH + "clock.py",
    ),
    "a late call does not catch up": (
        CLOCK,
        "1 if self.counts_calls else self.uncounted",
        "1",
        TORCH + "histories.py",
    ),
    "a fused overflow counts": (
        "backends/torch/optimizers.py",
        'getattr(optimizer, "found_inf", None)',
        "False",
        TORCH + "clock.py",
    ),
    "a second optimizer's step is another update": (
        CLOCK,
        "self.uncounted and part not in self._parts",
        "False",
        TORCH + "histories.py",
    ),
    "an added lr is taken for the peak": (
        "backends/torch/groups.py",
        "or not differs(share, 1) or",
        "or True or",
        TORCH + "histories.py",
    ),
    "a new scheduler forgets the scales": (
        HOOKS,
        "old.scale if keeps_scales else None",
        "None",
        TORCH + "histories.py",
    ),
    "a rate that was written by hand is applied": (
        HOOKS,
        "if foreign and driver and",
        "if False and",
        TORCH + "histories.py",
    ),
    "a restored optimizer needs no position": (
        "backends/torch/resume_checks.py",
        "if clock.is_placed or not clock.is_restored:",
        "if True:",
        TORCH + "histories.py",
    ),
    "a position may undo a cut": (
        "backends/torch/resume_checks.py",
        "if found or is_anew or",
        "if found or not saved or",
        TORCH + "histories.py",
    ),
    "a save hides a refusal": (
        "lrsched/run/state.py",
        "if self.refusal and not allow_change:",
        "if False:",
        TORCH + "histories.py",
    ),
    "a swapped optimizer is not found": (
        HOOKS,
        "hooks.hook_if_sharing(optimizer)",
        "pass",
        TORCH + "wrappers.py",
    ),
    "a rollback looks like the optimizer's own state": (
        HOOKS,
        "self._when_saved == (clock.updates, optimizers.fingerprint(inner))",
        "self._when_saved",
        TORCH + "wrappers.py",
    ),
    "the dummy step counts": (
        "backends/torch/optimizers.py",
        "return not any(",
        "return False and any(",
        "tests/trainers/test_torch_processes.py::test_ddp_and_fsdp2_through_a_distributed_checkpoint",
    ),
    "loading adds to the position": (
        CLOCK,
        "self.seek(position + flags.early)",
        "self.seek(self.position + position)",
        TORCH + "resume.py",
    ),
    "a checkpoint misses the last update": (
        CLOCK,
        "(0 if self.awaits_a_call else self.uncounted)",
        "0",
        TORCH + "resume.py",
    ),
    "saved scales are ignored": (
        "backends/torch/groups.py",
        "plan.scales[i] if takes_scale else record.scale",
        "record.scale",
        TORCH + "resume.py",
    ),
    "a changed past is accepted": (
        "lrsched/plan.py",
        "if partings := [",
        "if partings := [] and [",
        OPTAX + "state.py",
    ),
    "seek adds to Optax's count": (
        "backends/optax/counters.py",
        "min(k + counter.first, LAST_COUNT)",
        "k + int(on_host(part.fields[counter.field])[0])",
        OPTAX + "state.py",
    ),
}


def caught(copy, file, right, wrong, tests):
    source = (ROOT / file).read_text()
    if source.count(right) != 1:
        sys.exit(f"{file} no longer holds {right!r} once; update this fault")
    (copy / file).write_text(source.replace(right, wrong))
    done = subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "-qx", tests], cwd=copy, capture_output=True
    )
    (copy / file).write_text(source)
    return done.returncode == 1  # Any other status is not a failed test.


def main():
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "copy"
        shutil.copytree(
            ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__")
        )
        for name, fault in FAULTS.items():
            found = caught(copy, *fault)
            missed += not found
            print("caught" if found else "MISSED", name, flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
