"""Time to read and audit long logs: python benchmarks/audit.py"""

import tempfile
import time
from pathlib import Path

import numpy as np

import lrsched
from lrsched.analysis.auditing import audit

FORMATS = {
    "CSV": ("step,loss,lr\n", "{},2.5,{!r}\n"),
    "CSV, 3 digits": ("step,loss,lr\n", "{},2.5,{:.2e}\n"),
    "JSON Lines": ("", '{{"step": {}, "loss": 2.5, "lr": {!r}}}\n'),
}


def seconds_to_audit(path: Path, rows: int, form: str, faulty: bool) -> float:
    schedule = lrsched.warmup_cosine(peak=3e-4, total=rows, warmup="2%", end="10%")
    k = np.arange(rows)
    if faulty:  # Doubled on resume, then restarted.
        k = np.select([k < rows // 4, k < rows // 2], [k, k + rows // 4], k - rows // 2)
    header, row = FORMATS[form]
    rates = schedule.values(k).tolist()
    path.write_text(header + "".join(map(row.format, range(1, rows + 1), rates)))
    began = time.process_time()
    kinds = [finding.kind for finding in audit(path, schedule).findings]
    seconds = time.process_time() - began
    assert kinds == ["jump", "restart"] * faulty, kinds
    return seconds


def main() -> None:
    print(f"{'CPU seconds':28}{'100,000 rows':>14}{'1,000,000 rows':>16}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as folder:
        for form in FORMATS:
            for faulty in (False, True):
                short, long = (
                    seconds_to_audit(Path(folder, "log"), rows, form, faulty)
                    for rows in (100_000, 1_000_000)
                )
                name = f"{form}, {'two faults' if faulty else 'clean'}"
                print(f"{name:28}{short:14.2f}{long:16.2f}{long / short:7.1f}")


if __name__ == "__main__":
    main()
