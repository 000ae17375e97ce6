"""Time `make` targets as a new user meets them: in a clone of HEAD, with no cached results.

`python benchmarks/commands.py run verify` times those two. The clone stays in `runs/clone`, with
what the last target wrote.
"""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from timing import save, timed

ROOT = Path(__file__).parents[1]
CLONE = ROOT / "runs" / "clone"


def call(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


if __name__ == "__main__":
    if not CLONE.exists():
        call("git", "clone", "--quiet", ROOT, CLONE)
    call("git", "-C", CLONE, "fetch", "--quiet", "origin", "HEAD")
    call("git", "-C", CLONE, "checkout", "--quiet", "--force", "FETCH_HEAD")
    call("make", "-C", CLONE, "setup")
    for target in sys.argv[1:]:
        shutil.rmtree(CLONE / "runs", ignore_errors=True)
        seconds, _ = timed(functools.partial(call, "make", "-C", CLONE, target))
        print(f"make {target}: {seconds:.0f} seconds", flush=True)
        save(f"make_{target}", torch.device("cpu"), {"seconds": seconds})
