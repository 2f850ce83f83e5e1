"""Redraw the pictures under docs/images/. Run it with: python docs/make_images.py

The gallery's panels are the calls in the tables of gallery.md, so the two cannot drift apart.
"""

import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

import lrsched
from lrsched.analysis.plotting import plot

DOCS = Path(__file__).resolve().parent
GALLERY = DOCS / "reference/gallery.md"
COLUMNS = 4
BASE = lrsched.warmup_cosine(1, 100, 10)


def gallery():
    """For each picture in gallery.md, the name and schedule of each row in the table below it."""
    names = {**vars(lrsched), **vars(lrsched.shapes), "s": BASE}
    sections = re.split(r"\]\(\.\./images/(\w+)\.png\)", GALLERY.read_text("utf-8"))
    for picture, text in zip(sections[1::2], sections[2::2], strict=True):
        rows = re.findall(r"^\| ([^|`]+) \| `([^`]+)` \|", text, re.MULTILINE)
        yield picture, {name: eval(call, names) for name, call in rows}


def draw(panels, over_base):
    rows = -(-len(panels) // COLUMNS)
    figure = Figure(figsize=(2.5 * COLUMNS, 1.8 * rows), layout="constrained")
    for i, (name, schedule) in enumerate(panels.items(), start=1):
        ax = figure.add_subplot(rows, COLUMNS, i)
        until = max(schedule.total or 0, 100)
        if over_base:
            ax.plot(BASE.values(range(until + 1)), color="0.8", linewidth=3)
        plot(schedule, ax=ax, until=until)
        ax.set(title=name, xlabel="", ylabel="")
    picture = io.BytesIO()
    figure.savefig(picture, dpi=90)
    return Image.open(picture).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE)


def draw_the_tour():
    """Its blocks are run up to the one that saves the picture."""
    text = (DOCS / "tour.md").read_text("utf-8").partition("](images/tour.png)")[0]
    with contextlib.chdir(DOCS / "images"):
        exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})


def main():
    draw_the_tour()
    for name, panels in gallery():
        draw(panels, over_base=name == "edits").save(DOCS / f"images/{name}.png", optimize=True)
    files = [f"examples/schedules/{name}.yaml" for name in ("cosine", "wsd", "inverse_sqrt")]
    command = ["lrsched", "plot", *files, "-o", "docs/images/readme.png", "--force"]
    subprocess.run([sys.executable, "-m", *command], cwd=DOCS.parent, check=True)


if __name__ == "__main__":
    main()
