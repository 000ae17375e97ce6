"""Built-in tasks, task files as people save them, and tokenising what the user meant."""

import io
import itertools
import json

import pandas as pd
import pytest
import torch

import sparse_circuits as sc
import tiny
from sparse_circuits.support import files, tables
from sparse_circuits.support.files import DATA, read_json
from sparse_circuits.support.texts import read_texts
from sparse_circuits.tasks.read import BUILT_IN

FRAME = pd.DataFrame(tiny.RECORDS)
CSV = FRAME.to_csv(index=False)
ROW = tiny.RECORDS[0]


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_tasks_are_seeded_and_distinct(gpt2, name):
    task = sc.load_task(name, gpt2, n=64)
    assert len({pair.clean for pair in task.pairs}) == 64
    assert (
        sc.load_task(name, gpt2, n=5).pairs
        == task.pairs[:5]
        != sc.load_task(name, gpt2, 5, seed=1).pairs
    )
    assert list(task.to_frame()) == ["clean", "corrupt", "answers", "wrong_answers"]
    for pair in task.pairs:
        assert pair.clean.count(gpt2.bos) == 1
        assert len(pair.clean) == len(pair.corrupt) > (40 if name == "ioi-long" else 5)


def test_rehearsal_shares_no_name_or_template_with_a_task():
    def gather(folder):
        specs = [read_json(path) for path in (DATA / folder).glob("*.json")]
        words = (spec["words"].get(kind, []) for spec in specs for kind in ("name", "event", "arg"))
        return set(itertools.chain(*words, *(spec["templates"] for spec in specs)))

    assert gather("rehearsal").isdisjoint(gather("tasks"))
    assert not {"agreement", "induction"} & {path.stem for path in (DATA / "rehearsal").iterdir()}


def test_metrics_follow_their_definitions(gpt2):
    task = sc.load_task("greater-than", gpt2, n=1)
    year, probs = (
        int(task.pairs[0].row["label"]),
        gpt2.logits(task.pairs[0].clean)[0, -1].softmax(0),
    )
    years = probs[[gpt2.encode(f"{y:02}")[1] for y in range(100)]]
    expected = years[year + 1 :].sum() - years[: year + 1].sum()
    assert sc.score_task(gpt2, task).clean[0] == pytest.approx(expected.item(), abs=1e-4)

    model = tiny.load()
    rows = [ROW | {"answer": ["Mary", "Kate"], "wrong_answer": ["John", "Paul"], "weight": 2}]
    logits = model.logits(model.encode(ROW["clean"]))[0, -1]
    ids = [model.encode(f" {name}")[1] for name in ("Mary", "Kate", "John", "Paul")]
    for metric, value in [
        (None, logits[ids[:2]].mean() - logits[ids[2:]].mean()),
        ("logit-margin", logits[ids[:2]].mean() - logits[ids[2:]].max()),
        ("prob-diff", logits.softmax(0)[ids] @ torch.tensor([1, 1, -1, -1.0]).double()),
        (lambda x, row: row["weight"] * x[row["answer_ids"][1]], 2 * logits[ids[1]]),
    ]:
        scores = sc.score_task(model, sc.load_task(rows, model, metric=metric))
        assert scores.clean[0] == pytest.approx(value.item())


def saved_by(write, **options):
    write(file := io.BytesIO(), **options)
    return file.getvalue()


SAVED = {
    "plain.csv": CSV.encode(),
    "index.csv": FRAME.assign(note="x").to_csv().encode(),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t").encode(),
    "excel.csv": ("sep=;\n" + FRAME.to_csv(index=False, sep=";"))
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "unicode.txt": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "titled.csv": ("Café prompts,,,\n,,,\n" + CSV + ",,,\n\n").encode("cp1252"),
    "shouting.csv": FRAME.set_axis(["Clean", "CORRUPTED", "Answer", "Wrong Answer"], axis=1)
    .to_csv()
    .encode(),
    "joined.csv": (CSV[: CSV.index("\n") + 1] + CSV).replace("Mary,John", "Mary,John,,").encode(),
    "pipes.txt": FRAME.to_csv(index=False, sep="|").replace("|", "| ").encode(),
    "lines.json": "\n".join(map(json.dumps, tiny.RECORDS)).encode(),
    "titled.xlsx": saved_by(FRAME.to_excel, startrow=2, startcol=1),
    "frame.parquet": saved_by(FRAME.to_parquet),
    "list.json": json.dumps(tiny.RECORDS).encode(),
    "list.jsonl": json.dumps(tiny.RECORDS, indent=1).encode(),
    "lines.jsonl": "\n\n".join(map(json.dumps, tiny.RECORDS)).encode(),
    "auto.json": json.dumps(
        {
            "seq_labels": ["a"],
            "prompts": [
                {"clean": a, "corrupt": b, "answers": [f" {c}"], "wrong_answers": [f" {d}"]}
                for a, b, c, d in tiny.ROWS
            ],
        }
    ).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_form_of_file_reads_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert sc.load_task(tmp_path / name, tiny.load()).pairs == tiny.task(tiny.load()).pairs


def test_frames_ids_mappings_and_our_own_csv_read_the_same(tmp_path):
    model = tiny.load()
    task = tiny.task(model)
    ids = {
        "correct_idx": [float(p.answers[0]) for p in task.pairs],
        "incorrect_idx": [p.wrong_answers[0] for p in task.pairs],
    }
    task.to_frame().to_csv(tmp_path / "ours.csv")
    hard = FRAME.rename(columns={"corrupt": "Hard"}).assign(corrupted="unused")
    for source, columns in [
        (FRAME, None),
        (FRAME[["clean", "corrupt"]].assign(**ids, label=1), None),
        (tmp_path / "ours.csv", None),
        (hard, {"corrupt": "Hard"}),
    ]:
        assert sc.load_task(source, model, columns=columns).pairs == task.pairs
    assert set(sc.load_task(FRAME, model, n=2).pairs) < set(task.pairs)


def test_none_and_05_stay_text(tmp_path, gpt2):
    (tmp_path / "a.csv").write_text(
        "clean,corrupt,answer,wrong_answer\nx is,y is,None,NA\nin 17,in 18,05,5\n"
    )
    frame = sc.load_task(tmp_path / "a.csv", gpt2).to_frame()
    assert frame["answers"].tolist() == [[" None"], ["05"]]
    assert frame["wrong_answers"].tolist() == [[" NA"], ["5"]]


@pytest.mark.parametrize("label", ["05", "5", 5, 5.0])
def test_a_label_year_means_greater_than(gpt2, label):
    row = {"clean": "From 1705 to 17", "corrupted": "From 1701 to 17", "label": label}
    pair = sc.load_task([row], gpt2).pairs[0]
    assert pair.row["wrong_answers"] == ["00", "01", "02", "03", "04", "05"]
    assert len(pair.answers) == 94
    with pytest.raises(sc.InputError, match="start year"):
        sc.load_task([row | {"label": 0}], gpt2)


def test_there_is_exactly_one_bos_and_a_trailing_space_is_flagged():
    model = tiny.load()
    expected = sc.load_task([ROW], model).pairs
    assert sc.load_task([ROW | {"clean": tiny.END + ROW["clean"]}], model).pairs == expected
    assert sc.load_task([ROW], model, bos=False).pairs[0].clean == expected[0].clean[1:]
    for padded in ("{} ", " {}", " {}\u00a0"):
        with pytest.warns(UserWarning, match="trailing space"):
            task = sc.load_task([ROW | {"clean": padded.format(ROW["clean"])}], model)
        assert task.pairs == expected


def test_invisible_differences_do_not_change_the_tokens(gpt2):
    row = {"clean": " The café is", "corrupt": " The shop is", "answer": "a", "wrong_answer": "b"}
    pair = sc.load_task([row | {"clean": " The\u00a0cafe\u0301 is"}], gpt2).pairs[0]
    assert gpt2.pieces(pair.clean[1:]) == [" The", " café", " is"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"corrupt": "When Mary"}, r"(?s)unequal lengths.*' Mary'"),
        ({"corrupt": ROW["clean"]}, "identical"),
        ({"answer": "Zzyzx"}, r"tokens, not one: \[' ', 'Z'"),
        ({"answer": " John"}, "also a wrong answer"),
        ({"clean": " to" * 200, "corrupt": " a" * 200}, "context window"),
        ({"wrong_answer": None}, "no wrong answers"),
        ({"clean": 3}, "not both text"),
    ],
)
def test_a_bad_row_is_named_and_can_be_skipped(changes, message):
    rows = [ROW, ROW | changes]
    with pytest.raises(
        sc.InputError, match=f"(?s)row 2: .*{message.removeprefix('(?s)')}.*skip_invalid"
    ):
        sc.load_task(rows, tiny.load())
    with pytest.warns(UserWarning, match="Skipped 1 of 2"):
        assert len(sc.load_task(rows, tiny.load(), skip_invalid=True)) == 1


def test_one_foreign_id_refuses_the_whole_file():
    rows = [
        {"clean": " a", "corrupt": " to", "correct_idx": i, "incorrect_idx": 6} for i in (5, 10**5)
    ]
    with pytest.raises(sc.InputError, match="made for another tokenizer"):
        sc.load_task(rows, tiny.load(), n=1, skip_invalid=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no header"),
        ("a.csv", "clean,corrupt,answer,wrong_answer\n", "no rows"),
        ("a.csv", "clean,corrupt\na,b\n", "no answers"),
        ("a.csv", CSV.replace('"', ""), "line 2, has 6 cells"),
        ("a.csv", CSV[:60], "cut off"),
        ("a.csv", "clean,corrupt,Clean\na,b,c", "two columns"),
        ("a.csv", "PK\x03\x04\0\0", "not a text file"),
        ("a.csv", 'clean,corrupt\n"Hi" she said,b', "double quotes"),
        ("a.csv", 'clean,corrupt,answer,wrong_answer\n"a\nb",c\nd,e,f,g,h', "line 4, has 5"),
        ("a.xlsx", CSV, "damaged"),
        ("a.parquet", CSV, "damaged"),
        ("a.json", '[{"clean": "a"', "cut off"),
        ("a.json", "[" * 40 + "]" * 40, "nested"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.json", "[1]", "Give an object"),
        ("a.json", '[{"text": "a"}]', "has the columns text"),
        ("a.jsonl", "{}\n{", "line 2"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(sc.InputError, match=message):
        sc.load_task(tmp_path / name, tiny.load())


@pytest.mark.parametrize(("module", "limit"), [(files, "MAX_BYTES"), (tables, "MAX_ROWS")])
def test_limits_are_enforced(tmp_path, monkeypatch, module, limit):
    (tmp_path / "a.csv").write_text(CSV)
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(sc.InputError, match="over the limit"):
        sc.load_task(tmp_path / "a.csv", tiny.load())


def test_a_misspelt_task_gets_a_suggestion():
    with pytest.raises(sc.InputError, match="Did you mean 'greater-than'"):
        sc.load_task("greater_than", tiny.load())


def test_text_files(tmp_path):
    expected = ["One two three four. Five.", "Six seven eight"]
    for name, text in {
        "lines.txt": "\r\n".join(expected),
        "paragraphs.txt": "\n \n".join(expected) + "\n",
        "rows.jsonl": f'{{"text": "{expected[0]}"}}\n\n"{expected[1]}"',
    }.items():
        (tmp_path / name).write_text(text)
        assert list(read_texts(tmp_path / name)) == expected
