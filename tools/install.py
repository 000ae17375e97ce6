"""Create `.venv` with the locked versions. It needs nothing but the standard library."""

import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / "bin" / "python"
LOCK = ROOT / "requirements.lock"
CPU_BUILDS = "https://download.pytorch.org/whl/cpu"  # PyTorch's own builds without CUDA


def pip(*arguments: object, quiet: bool = False) -> bool:
    command = [PYTHON, "-m", "pip", "install", "--disable-pip-version-check", *arguments]
    return subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=quiet).returncode == 0


def install_cpu_build(torch: str) -> None:
    """On Linux the default build of torch brings gigabytes of CUDA, of no use without a GPU."""
    print("Installing the CPU build of torch.", flush=True)
    wanted = ["--no-deps", f"{torch}+cpu"]
    if not (pip(*wanted, quiet=True) or pip(*wanted, "--retries", "1", "-i", CPU_BUILDS)):
        print("No CPU build is within reach, so the default build of torch will be installed.")


def main() -> None:
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        sys.exit(
            f"The lock is for Python 3.11 to 3.13, and this is {platform.python_version()}. "
            "Name another one: make PYTHON=python3.12"
        )
    if not PYTHON.with_name("pip").exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=True)
    torch = next(line for line in LOCK.read_text().splitlines() if line.startswith("torch=="))
    if sys.platform == "linux" and not shutil.which("nvidia-smi"):
        install_cpu_build(torch)
    if not (pip("-r", LOCK) and pip("--no-deps", "--no-build-isolation", "-e", ".")):
        sys.exit("The set-up failed; pip's message is above. Repeating the command resumes it.")


if __name__ == "__main__":
    main()
