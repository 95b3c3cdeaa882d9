"""The peak memory of one batch of `valid caption`, by the photos' size: `python -m bench.photos`."""

import os
import sys
import tempfile
from pathlib import Path

from PIL import Image

from bench.measure import save

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = 16  # one batch of captions
SIZES = ((640, 480), (4000, 3000), (8000, 6000))


def peak_gibibytes(size: tuple[int, int], folder: Path) -> float:
    (photos := folder / "photos").mkdir()
    for i in range(PHOTOS):
        Image.new("RGB", size, (16 * i, 90, 160)).save(photos / f"{i}.jpg")
    command = [sys.executable, "-m", "valid_ext", "caption", str(photos), f"--out={folder}/run"]
    command += [f"--model={MODEL}", "--dtype=bfloat16", "--device=cpu", "--no-image-splitting"]
    command += ["--methods=plain", "--max-new-tokens=1"]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    if status:
        raise SystemExit("valid caption failed")
    return usage.ru_maxrss / 2**20


if __name__ == "__main__":
    rows = []
    for width, height in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append([f"{width} x {height}", f"{peak_gibibytes((width, height), Path(scratch)):.1f}"])
    note = f"One batch of {PHOTOS} JPEG photos through SmolVLM-256M in bfloat16, without image splitting."
    save("photos", ["each photo's pixels", "peak resident memory, GiB"], rows, [note])
