"""Create `.venv` with the locked versions. It needs nothing but the standard library."""

import platform
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / "bin" / "python"
LOCK = ROOT / "requirements.lock"
BUILDS = "https://download.pytorch.org/whl"  # PyTorch's own, with a folder for each kind
NEW_DRIVER, LEAST_DRIVER = 580, 525  # for the default build, which has CUDA 13, and for CUDA 12
TURING, BLACKWELL = 7.5, 10.0  # compute capabilities: the first with CUDA 13, and without 12.6


def pip(*arguments: object, quiet: bool = False) -> bool:
    # Most of the installed modules are never imported, so compiling them all would be a waste.
    flags = ["--disable-pip-version-check", "--no-compile"]
    command = [PYTHON, "-m", "pip", "install", *flags, *arguments]
    return subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=quiet).returncode == 0


def gpus() -> list[tuple[int, float]]:
    """Each NVIDIA GPU's driver version and compute capability."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout
    found = re.findall(r"^(\d+)[\d.]*, ([\d.]+)$", listed, re.MULTILINE)
    if not found:
        print("nvidia-smi lists no GPU that torch could use. Check the driver, or update it.")
    return [(int(driver), float(capability)) for driver, capability in found]


def linux_build(cards: list[tuple[int, float]]) -> str:
    """Which build of torch suits these GPUs: "cpu", "cu126", or "" for the default one."""
    if not cards:
        return "cpu"  # the default build brings gigabytes of CUDA
    driver, capabilities = cards[0][0], [capability for _, capability in cards]
    if driver >= NEW_DRIVER and min(capabilities) >= TURING:
        return ""
    if driver >= LEAST_DRIVER and max(capabilities) < BLACKWELL:
        return "cu126"
    print(
        f"No build of the locked torch runs these GPUs on driver {driver}, so the CPU will be "
        f"used. Update the driver to {NEW_DRIVER}, delete .venv, and set up again."
    )
    return "cpu"


def install_build(torch: str, build: str) -> None:
    print(f"Installing the {build} build of torch.", flush=True)
    if build != "cpu":  # pip 23.0 rejects the spelling of torch's requirements in that index
        pip("pip>=24", quiet=True)
    wanted = [f"{torch}+{build}", *["--no-deps"] * (build == "cpu")]
    if pip(*wanted, quiet=True) or pip(*wanted, "--retries", "1", "-i", f"{BUILDS}/{build}"):
        return
    if build != "cpu":
        sys.exit(
            f"This GPU needs {torch}+{build}, which is not within reach. Install it into .venv "
            "from a mirror, and set up again."
        )
    print("No CPU build is within reach, so the default build of torch will be installed.")


def check_mac(version: str, machine: str) -> None:
    if machine != "arm64":
        sys.exit(
            "torch has no current build for an Intel Mac. On Apple silicon, use a Python that was "
            "built for arm64. Otherwise use Linux, in a container or a hosted notebook."
        )
    if int(version.partition(".")[0]) < 14:
        sys.exit(
            f"The locked torch needs macOS 14, and this is {version}. Update macOS, or run "
            "`pip install -e .` in an environment of your own, which picks an older torch."
        )


def main() -> None:
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        sys.exit(
            f"The lock is for Python 3.11 to 3.13, and this is {platform.python_version()}. "
            "Name another one: make PYTHON=python3.12"
        )
    if sys.platform == "darwin":
        check_mac(platform.mac_ver()[0], platform.machine())
    if not PYTHON.with_name("pip").exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=True)
    torch = next(line for line in LOCK.read_text().splitlines() if line.startswith("torch=="))
    if sys.platform == "linux" and (build := linux_build(gpus())):
        install_build(torch, build)
    if not (pip("-r", LOCK) and pip("--no-deps", "--no-build-isolation", "-e", ".")):
        sys.exit("The set-up failed; pip's message is above. Repeating the command resumes it.")


if __name__ == "__main__":
    main()
