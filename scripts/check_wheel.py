"""The wheel holds exactly the tracked source files. The list of packages is kept by hand."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def tracked(*folders):
    listing = subprocess.check_output(["git", "ls-files", *folders], cwd=ROOT, text=True)
    return listing.splitlines()


def build(folder):
    """The sdist, and the wheel that is built from it."""
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return next(Path(folder).glob("*.tar.gz")), next(Path(folder).glob("*.whl"))


def main():
    expected = {name for name in tracked("lrsched") if not (ROOT / name).is_symlink()}
    expected |= {f"lrsched/{name}" for name in tracked("backends", "parity")}
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(build(folder)[1]) as wheel:
        found = {name for name in wheel.namelist() if ".dist-info/" not in name}
    if found != expected:
        sys.exit(f"missing: {sorted(expected - found)}\nextra: {sorted(found - expected)}")
    print(f"The wheel holds all {len(found)} source files.")


if __name__ == "__main__":
    main()
