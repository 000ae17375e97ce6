import shutil
import warnings

import matplotlib
import matplotlib.pyplot as plt
import pytest

import sparse_circuits as sc
import tiny

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _random_models_may_fail_their_tasks():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(cannot do|nothing to explain)")
        yield
    plt.close("all")


@pytest.fixture(scope="session")
def gpt2():
    return sc.load_model("gpt2", device="cpu", precision="exact")


@pytest.fixture(scope="session")
def sparse_gpt2(gpt2):
    return sc.load_model("sparse-gpt2", base=gpt2)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A tiny dense model and a briefly trained sparse one, as folders."""
    root = tmp_path_factory.mktemp("models")
    dense = tiny.save("gpt2", root / "tiny")
    sc.sparsify(dense, root / "sparse", density=0.1, steps=6, batch=2)
    return dense, str(root / "sparse")


@pytest.fixture(scope="module")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)
