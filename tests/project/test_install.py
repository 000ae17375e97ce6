"""The set-up's choice of a build of torch. Nothing is installed."""

from types import SimpleNamespace

import pytest

import install


@pytest.mark.parametrize(
    ("listed", "build"),
    [
        ("580.65.06, 9.0\n580.65.06, 9.0\n", ""),  # two H100s
        ("590.10, 7.5\n", ""),  # a T4
        ("535.104.05, 8.0\n", "cu126"),  # an A100 on an older driver
        ("580.65.06, 9.0\n580.65.06, 7.0\n", "cu126"),  # a V100 among them
        ("570.86.10, 12.0\n", "cpu"),  # too new for one build, on a driver too old for the other
        ("510.47.03, 8.6\n", "cpu"),
        ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n", "cpu"),
    ],
)
def test_the_build_suits_the_gpus(monkeypatch, capsys, listed, build):
    monkeypatch.setattr(install.shutil, "which", lambda name: name)
    monkeypatch.setattr(install.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=listed))
    assert install.linux_build(install.gpus()) == build
    assert ("driver" in capsys.readouterr().out) == (build == "cpu")


def test_a_gpu_never_gets_a_build_that_cannot_run_it(monkeypatch):
    monkeypatch.setattr(install, "pip", lambda *_, **__: False)
    with pytest.raises(SystemExit, match="cu126, which is not within reach"):
        install.install_build("torch==2.13.0", "cu126")


def test_an_old_pip_is_replaced_before_it_reads_the_index_of_a_gpu_build(monkeypatch):
    installed = []

    def pip(wanted, *options, **_):
        if wanted.startswith("pip") or ("pip>=24" in installed and "-i" in options):
            installed.append(wanted)
        return wanted in installed

    monkeypatch.setattr(install, "pip", pip)
    install.install_build("torch==2.13.0", "cu126")
    assert installed == ["pip>=24", "torch==2.13.0+cu126"]


@pytest.mark.parametrize(
    ("version", "machine", "way_out"), [("15.1", "x86_64", "Linux"), ("13.6", "arm64", "macOS 14")]
)
def test_a_mac_that_the_lock_excludes_is_told_what_to_do(version, machine, way_out):
    install.check_mac("14.0", "arm64")
    with pytest.raises(SystemExit, match=way_out):
        install.check_mac(version, machine)
