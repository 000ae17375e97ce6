"""Every notebook through papermill, on tiny models, and what the runner does when one fails."""

import json
import re

import nbformat
import pandas as pd
import pytest

import sparse_circuits as sc
import tiny
import verify
from sparse_circuits.cli import main
from sparse_circuits.notebook import plan as parameters
from sparse_circuits.support.files import NOTEBOOKS

NAMES = sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb"))
LONG = (
    "circuits",
    "frontier",
    "interventions",
    "mechanism",
    "rankings",
    "robustness",
    "sparsify",
)  # papermill runs each too
MECHANISM = tiny.swapped(tiny.RECORDS[2]) | {"n_prompts": 2, "n_tested": 2, "force": True}

MASK = {"fit_prompts": 4, "updates": 2}
FRONTIER = {"n_prompts": 2, "skill_prompts": 2, "mass_prompts": 2, "trace_prompts": 1}
TOY = {"layers": 2, "heads": 2, "dense_steps": 150, "n_seeds": 1, "n_prompts": 12}


def figures(names, out, preset="quick", **values):
    values = {"cache": out / "cache", "device": "cpu"} | values
    flags = [part for key, value in values.items() for part in ("-p", key, str(value))]
    return main(["figures", *names, "--preset", preset, "--out", str(out), *flags])


def written(out, name):
    return {path.suffix for path in out.glob(f"{name}.*")}


def assert_the_hand_agrees(notebook):
    """A notebook builds its method by hand, and says what that and the library give."""
    said = re.findall(r'"By hand: (\S+)\. The library: (\S+)\."', notebook.read_text())
    assert said
    for by_hand, library in said:
        assert float(by_hand) == pytest.approx(float(library), rel=2e-3, abs=1e-4)


@pytest.mark.slow
def test_the_paper_preset_runs_on_tiny_models_of_its_architectures(folders, tmp_path):
    olmo, pythia = (tiny.save(family, tmp_path / family) for family in ("olmo", "gpt_neox"))
    tiny.stock_checkpoint(olmo, tmp_path / "sparse-olmo7b")  # whose name brings the paper's gate
    values = {
        "dense": folders[0],
        "sparse": folders[1],
        "second_dense": olmo,
        "second_sparse": tmp_path / "sparse-olmo7b",
        "models": f"{folders[0]},{pythia}",
        "n_prompts": 3,
        "second_n_prompts": 2,
        "grid": 4,
        "force": "true",
    }
    out = tmp_path / "out"
    assert figures([], out, "paper", **values) == 0
    for name in parameters.FIGURES:
        assert written(out, name) == {".png", ".pdf", ".csv", ".json", ".ipynb", ".html"}
        assert_the_hand_agrees(out / f"{name}.ipynb")
        cells = nbformat.read(out / f"{name}.ipynb", 4).cells
        assert not any(cell.source.endswith("\n") for cell in cells if cell.cell_type == "code")

    record = json.loads((out / "explained_effect.json").read_text())
    panels, table = record["headline"]["panels"], pd.read_csv(out / "explained_effect.csv")
    assert list(panels) == ["Greater Than", "IOI", "Docstring", "IOI Long"]
    models = [sc.load_model(folder, device="cpu") for folder in folders]
    task = sc.load_task("ioi", models[0], n=3)
    expected = sc.compare(*models, task, ablation="mean", grid=4, force=True)
    assert panels["IOI"]["ratio"] == expected.ratio
    assert table[table["panel"] == "IOI"]["mean"].tolist() == pytest.approx(
        expected.to_frame()["mean"].tolist(), abs=1e-4
    )
    assert (record["version"], record["parameters"]["force"]) == (2, True)

    assert list(verify.failures(out, seed=0)) == []
    panels["IOI"]["sparse"]["accuracy"] += 0.1  # which only running the model can refute
    (out / "explained_effect.json").write_text(json.dumps(record))
    assert "accuracy: stored" in next(verify.failures(out, seed=0))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("circuits", {"n_prompts": 2, "force": True, "tasks": "ioi", "method": "learned"} | MASK),
        pytest.param(
            "rankings",
            {"n_prompts": 2, "force": True, "tasks": "ioi", "grid": 4},
            marks=pytest.mark.slow,
        ),
        ("sparsify", {"steps": 2, "n_prompts": 2, "length": 100}),
        ("interventions", {"n_prompts": 2}),
        ("mechanism", MECHANISM),
        ("frontier", {"tasks": "ioi", "grid": 4} | FRONTIER),
    ],
)
def test_the_other_notebooks_run(folders, tmp_path, name, values):
    assert figures([name], tmp_path, dense=folders[0], sparse=folders[1], **values) == 0
    assert written(tmp_path, name) >= {".csv", ".ipynb", ".html"}
    assert_the_hand_agrees(tmp_path / f"{name}.ipynb")
    if name not in ("sparsify", "interventions"):
        assert list(verify.failures(tmp_path, seed=0)) == []


@pytest.mark.slow
def test_the_gallerys_page_is_the_viewer(folders, tmp_path):
    (texts := tmp_path / "mine.txt").write_text("Mary went to\tMary\nJohn gave a")
    assert figures(["gallery"], tmp_path, dense=folders[0], sparse=folders[1], texts=texts) == 0
    assert "<title>Traces of 2 prompts</title>" in (tmp_path / "gallery.html").read_text()
    table = pd.read_csv(tmp_path / "gallery.csv")
    assert table["varied"].tolist() == ["one word"] * 2 + ["whole prompt"] * 4
    assert table["opens"].tolist() == [False, True] * 3


@pytest.mark.slow
def test_the_robustness_notebook_varies_one_thing_in_each_row(folders, tmp_path):
    values = {"dense": folders[0], "sparse": folders[1], "force": True, "tasks": "ioi,agreement"}
    values |= {"earlier": tmp_path / "earlier", "skills": "recall", "few_prompts": 1}
    earlier = sc.sparsify(folders[0], values["earlier"], density=0.3, steps=1, batch=2)
    assert figures(["robustness"], tmp_path, n_prompts=2, **values) == 0
    table = pd.read_csv(tmp_path / "robustness.csv").set_index(["factor", "choice"])
    assert len(table) == 15
    assert_the_hand_agrees(tmp_path / "robustness.ipynb")
    assert list(verify.failures(tmp_path, seed=0)) == []
    models = [sc.load_model(folder, device="cpu") for folder in folders]
    task = sc.load_task("ioi", models[0], n=4)
    protocol = {"ablation": "mean", "grid": 32, "force": True}
    for row, options in {
        ("Reference", "IOI"): {},
        ("Threshold", "0.8"): {"threshold": 0.8},
        ("Ranking", "shared"): {"ranking": "shared", "fit_on": task[2:3]},
        ("Ablation", "zero"): {"ablation": "zero"},
    }.items():
        expected = sc.compare(*models, task[:2], **protocol | options)
        assert table.loc[row, ["dense", "sparse"]].tolist() == expected.counts
        assert table.loc[row, "sparse_effect"] == pytest.approx(expected.sparse.gains.mean(), 1e-3)

    record = json.loads((tmp_path / "robustness.json").read_text())
    healing = {row["choice"]: row for row in record["headline"]["healing"]}
    assert list(healing) == ["IOI", "Agreement"]
    then, now = (sc.compare(models[0], m, task[:2], **protocol) for m in (earlier, models[1]))
    assert table.loc["Earlier model", "IOI"]["sparse"] == then.counts[1]
    assert healing["IOI"]["ratio"] == pytest.approx(now.ratio / then.ratio)
    healing["IOI"]["later"] += 1
    (tmp_path / "robustness.json").write_text(json.dumps(record))
    assert "healing, IOI: stored" in next(verify.failures(tmp_path, seed=None))


@pytest.mark.parametrize("name", NAMES)
def test_committed_notebooks_are_clean_and_take_the_common_parameters(name):
    code = [c.source for c in nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells]
    assert not any("sparse_circuits." in source for source in code)  # public names only
    assert {"seed", "device", "out", "cache"} <= parameters.declared(
        NOTEBOOKS / f"{name}.ipynb"
    ).keys()
    for cell in nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4).cells:
        for output in cell.get("outputs", []):
            assert output.output_type in ("execute_result", "display_data")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"n_prompt": 3}, "Did you mean 'n_prompts'"),
        ({"n_prompts": "many"}, "must be a whole number"),
        ({"n_prompts": 0}, "greater than or equal to 1"),
        ({"force": "maybe"}, "true or false"),
        ({"threshold": 90}, "0.9 means 90%"),
        ({"tasks": ""}, "is empty"),
    ],
)
def test_a_bad_parameter_is_refused_before_any_work(tmp_path, capsys, values, message):
    assert figures([], tmp_path / "out", **values) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_false_on_the_command_line_is_false():
    planned = parameters.plan(
        ["explained_effect"], "quick", None, [("force", "false"), ("tasks", "ioi")]
    )
    assert (planned["explained_effect"]["force"], planned["explained_effect"]["tasks"]) == (
        False,
        ["ioi"],
    )


def test_the_paper_preset_without_a_sparse_model_says_how_to_train_one(folders, tmp_path, capsys):
    second = {"second_dense": folders[0], "second_sparse": ""}
    assert figures(["explained_effect"], tmp_path, "paper", **second) == 2
    said = capsys.readouterr().err
    assert f"sparse-circuits sparsify {folders[0]} --out" in said
    assert "FLOP" in said


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("import os; os.kill(os.getpid(), 9)", 1, "was killed"),
        (
            "from sparse_circuits import InputError; raise InputError('Not so.')",
            2,
            "sparse-circuits: Not so.",
        ),
    ],
)
def test_a_failure_leaves_earlier_figures_untouched(tmp_path, capsys, ending, status, message):
    sources = [
        'out: str = ""',
        "import os, pathlib\nfrom sparse_circuits.support import runtime",
        "from sparse_circuits.support import files",
        "runtime.say('Halfway.')",
        "pathlib.Path(os.environ[files.STAGING], 'broken.png').write_text('new')",
        ending,
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    notebook.cells[0].metadata.tags, notebook.metadata.language_info = (
        ["parameters"],
        {"name": "python"},
    )
    nbformat.write(notebook, tmp_path / "broken.ipynb")
    out = tmp_path / "out"
    out.mkdir()
    (out / "broken.png").write_text("old")
    assert main(["figures", str(tmp_path / "broken.ipynb"), "--out", str(out)]) == status
    said = capsys.readouterr().err
    assert "Halfway." in said
    assert message in said
    assert "Traceback" not in said
    assert (out / "broken.png").read_text() == "old"
    assert not list(out.glob(".partial*"))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LONG)) for name in NAMES]
)
def test_every_cell_can_be_run_twice(folders, tmp_path, name):
    values = MECHANISM | {"dense": folders[0], "sparse": folders[1], "models": [folders[0]]}
    values |= {"n_prompts": 2, "steps": 2, "length": 100, "device": "cpu", "tasks": ["ioi"]}
    values |= {"out": str(tmp_path), "cache": str(tmp_path / "cache")}
    values |= {"n_prompts": 1} if name == "gallery" else {}
    if name == "chat":
        model = tiny.chat_model()
        for part in (model._hf, model.tokenizer):
            part.save_pretrained(tmp_path / "tiny")
        values |= {"dense": str(tmp_path / "tiny"), "questions": ["Who is [Mary]?"]}
        values |= {"reply_tokens": 2}
    values |= FRONTIER if name == "frontier" else {}
    values |= MASK | {"grid": 4} | (TOY if name == "addition" else {})
    variables = tiny.run_cells(NOTEBOOKS / f"{name}.ipynb", values, times=2)
    if name == "addition":
        scores = pd.read_csv(tmp_path / "addition.csv")
        assert variables["by_hand"] == pytest.approx(variables["library"], abs=1e-3)
        assert scores["model"].tolist() == ["toy", "Sparse toy"]
        assert scores["loss"].max() < 2  # a guess at each digit would cost 2.3
        assert list(verify.failures(tmp_path, seed=None)) == []
    elif name == "chat":
        assert variables["by_hand"] == pytest.approx(variables["found"][0][0].probability, rel=1e-3)
        assert pd.read_csv(tmp_path / "chat.csv")["question"].tolist() == values["questions"]
    elif name == "explore":
        variables["explorer"].wait()
        assert [trace.model for trace in variables["explorer"].traces] == [
            "tiny",
            "Sparse tiny (sparse)",
        ]
    else:
        record = json.loads((tmp_path / f"{name}.json").read_text())
        assert [model["name"] for model in record["models"]] == ["tiny", "Sparse tiny (sparse)"]
        assert not pd.read_csv(tmp_path / f"{name}.csv").duplicated().any()


@pytest.mark.parametrize("name", NAMES)
def test_every_notebook_can_be_planned(name, capsys):
    assert main(["figures", name, "--preset", "full", "--dry-run"]) == 0
    assert name in capsys.readouterr().out


def test_a_corruption_goes_to_the_tasks_that_have_it(tmp_path):
    study = sc.Study("mine", {"out": str(tmp_path), "__annotations__": {"out": str}})
    tasks = study.tasks(["greater-than", "ioi"], tiny.load(), 2, "log-sum-exp", "other event")
    assert [task.title for task in tasks] == ["Greater Than, other event", "IOI"]
    assert {task.metric for task in tasks} == {"log-sum-exp"}
    with pytest.raises(sc.InputError, match="subject swapped"):
        study.tasks(["ioi"], tiny.load(), 2, corruption="subject swaped")


def test_a_caption_names_only_the_stand_ins_that_are_drawn(tmp_path):
    study = sc.Study("head_statistics", {"out": str(tmp_path), "__annotations__": {"out": str}})
    assert study.stand_ins(["GPT-2 medium", "GPT-2 xl"]) == "GPT-2 medium stands in for GPT-2 xl."


def test_a_figure_is_published_with_the_parameters_that_it_has_by_then(folders, tmp_path):
    variables = {"out": str(tmp_path), "dense": folders[1], "n_prompts": 1, "force": True}
    variables["__annotations__"] = {name: type(value) for name, value in variables.items()}
    study = sc.Study("mine", variables)
    study.load(variables["dense"])
    variables |= {"dense": folders[0], "n_prompts": 2}
    model = study.load(variables["dense"])
    results = [study.compare(model, model, sc.load_task("ioi", model, 2))] * 2
    study.publish(sc.plot(results), results)
    record = json.loads((tmp_path / "mine.json").read_text())
    assert record["parameters"]["n_prompts"] == 2
    assert [model["name"] for model in record["models"]] == ["tiny"]
    assert list(record["headline"]["panels"]) == ["IOI", "IOI (2)"]
    assert set(pd.read_csv(tmp_path / "mine.csv")["model"]) == {"tiny", "tiny (2)"}
    variables["n_prompts"] = "two"
    with pytest.raises(sc.InputError, match="whole number"):
        study.publish(sc.plot(results), results)


def test_the_manuals_own_notebook_runs_and_is_listed(folders, tmp_path, capsys):
    page = (tiny.ROOT / "docs" / "notebooks.md").read_text()
    cells = [
        nbformat.v4.new_code_cell(code) for code in re.findall(r"```python\n(.*?)```", page, re.S)
    ]
    cells[0].metadata.tags = ["parameters"]
    language = {"language_info": {"name": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=language), tmp_path / "own.ipynb")
    values = {"dense": folders[0], "sparse": folders[1], "n_prompts": 2, "force": True}
    assert figures([str(tmp_path / "own.ipynb")], tmp_path / "out", **values) == 0
    assert written(tmp_path / "out", "own") >= {".png", ".csv", ".json", ".ipynb"}
    assert main(["figures", str(tmp_path / "own.ipynb"), "--dry-run", "-p", "n_prompts", "9"]) == 0
    assert "n_prompts=9" in capsys.readouterr().out
