"""Install as a stranger would, into empty environments, and use it from outside the checkout.

Each way of installing is paired with one set of frameworks. The git URL installs HEAD.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from scripts.check_wheel import ROOT, build

ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


def run(folder, program, *arguments, code=0, says=""):
    command = [folder / "env/bin" / program, *arguments]
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    output = done.stdout + done.stderr
    if done.returncode != code or says not in output:
        sys.exit(
            f"{command} should exit {code} and say {says!r}; it exited {done.returncode}:\n{output}"
        )


def try_out(folder, requirement, framework):
    venv.create(folder / "env", with_pip=True)
    shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
    run(folder, "pip", "install", "-c", ROOT / "requirements/dev.txt", requirement)
    run(folder, "lrsched", "show", "schedule.yaml", says="1-sqrt")
    run(folder, "python", "-m", "lrsched", "diff", "schedule.yaml", "schedule.yaml")
    run(folder, "lrsched", "parity", code=2, says="extra")
    run(folder, "lrsched", "plot", "schedule.yaml", "-o", "s.png", code=2, says="[plot] extra")
    run(folder, "python", "-c", "from lrsched import *; from lrsched.analysis import *")
    for name, function in (("torch", "to_torch"), ("jax", "to_optax")):
        if name == framework:
            run(folder, "python", f"train_{name}.py", "run", says="update 290")
        else:
            call = f"import lrsched; lrsched.{function}(lrsched.constant(1))"
            run(folder, "python", "-c", call, code=1, says=f"[{name}] extra")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        sdist, wheel = build(scratch)
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
        # The pip that comes with Python 3.11 refuses a URL without a host.
        url = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
        for way, requirement, framework in (
            ("wheel", wheel, None),
            ("sdist", f"{sdist}[jax]", "jax"),
            ("git URL", f"lrsched-ir[torch] @ {url}@{head}", "torch"),
        ):
            with tempfile.TemporaryDirectory() as folder:
                try_out(Path(folder), requirement, framework)
            print(f"From the {way}, with {framework or 'neither framework'}: works.")


if __name__ == "__main__":
    main()
