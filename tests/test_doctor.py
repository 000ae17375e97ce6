"""The command `doctor`."""

import os
import subprocess
import sys

import pytest

import tiny
from sparse_circuits import doctor
from sparse_circuits.cli import main


def test_the_doctor_passes_on_a_bare_image():
    program = (
        "import sys; from sparse_circuits.cli import main;"
        "sys.modules |= dict.fromkeys(['papermill', 'transformer_lens']);"
        "from sparse_circuits import doctor; doctor.FAMILIES = {'gpt2': {}};"
        "sys.exit(main(['doctor', '--device', 'cpu']))"
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    table = subprocess.check_output([sys.executable, "-c", program], env=offline, text=True)
    assert (table.count("ok (error"), table.count("skipped: no")) == (30, 2)
    assert "error 0e+00" not in table.splitlines()[1]  # float32 is not compared with itself


def test_the_doctor_notices_a_wrong_number_and_a_crash(monkeypatch, capsys):
    checks = {
        "wrong": doctor.Check("a number", lambda m, t: m._hf.dtype.itemsize**3),
        "crash": doctor.Check("another", lambda m, t: 1 / (m._hf.dtype.itemsize - 2)),
    }
    monkeypatch.setattr(doctor, "ON_ANY", {})
    monkeypatch.setattr(doctor, "ON_DENSE", checks)
    assert main(["doctor", "--device", "cpu"]) == 2
    _, wrong, crash = capsys.readouterr().out.splitlines()
    assert "FAILED (error 9e-01)" in wrong
    assert "FAILED: ZeroDivisionError" in crash


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_the_whole_doctor_passes(processes):
    table = subprocess.check_output(
        [*tiny.launcher(processes), "doctor", "--device", "cpu"], text=True
    )
    assert table.count("ok (error") == 32
