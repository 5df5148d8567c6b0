"""Epochs on ML-1M on an idle CPU, and beside one busy process: python benchmarks/busy.py"""

import subprocess
import sys
from typing import Any

from splits import drop_validation, load_split
from timing import save_rows

import dbvae_lib as dv

split = drop_validation(load_split("ml-1m"))


def time_epoch(cls: Any) -> float:
    return cls(max_epochs=11).fit(split, device="cpu", progress=False).curve["seconds"][1:].mean()


for cls in (dv.MultVAE, dv.DBVAE):
    idle = time_epoch(cls)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            contended = time_epoch(cls)
        finally:
            busy_process.kill()
    row = {"model": cls.__name__, "idle s": idle, "contended s": contended, "ratio": contended / idle}
    save_rows("busy", [row], ["model"])
