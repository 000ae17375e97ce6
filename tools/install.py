"""Create `.venv` with the locked versions. It needs nothing but the standard library."""

import platform
import shutil
import subprocess
import sys
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / "bin" / "python"
LOCK = ROOT / "requirements.lock"
CPU_BUILDS = "https://download.pytorch.org/whl/cpu"  # PyTorch's own builds without CUDA


def pip(*arguments: object) -> bool:
    command = [PYTHON, "-m", "pip", "install", "--disable-pip-version-check", *arguments]
    return subprocess.run(list(map(str, command)), cwd=ROOT).returncode == 0


def reachable(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=10).close()
    except OSError:
        return False
    return True


def main() -> None:
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        sys.exit(
            f"The lock is for Python 3.11 to 3.13, and this is {platform.python_version()}. "
            "Name another one: make PYTHON=python3.12"
        )
    if not PYTHON.with_name("pip").exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=True)
    torch = next(line for line in LOCK.read_text().splitlines() if line.startswith("torch=="))
    # On Linux the default build of torch brings gigabytes of CUDA, of no use without a GPU.
    if sys.platform == "linux" and not shutil.which("nvidia-smi"):
        if not (reachable(f"{CPU_BUILDS}/torch/") and pip("--no-deps", "-i", CPU_BUILDS, torch)):
            print("PyTorch's CPU builds are out of reach; taking the build that pip finds.")
    if not (pip("-r", LOCK) and pip("--no-deps", "--no-build-isolation", "-e", ".")):
        sys.exit("The set-up failed; pip's message is above. Repeating the command resumes it.")


if __name__ == "__main__":
    main()
