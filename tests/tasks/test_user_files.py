"""Task and text files that are easy to misread, each with its right result."""

import json
import random
import warnings

import pandas as pd
import pytest
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import sparse_circuits as sc
import tiny
from sparse_circuits.support import files, tables
from sparse_circuits.support.texts import read_texts

ROW = tiny.RECORDS[0]
PROMPTS = {name: ROW[name] for name in ("clean", "corrupt")}


def clean_metric(model, source, **options):
    return sc.score_task(model, sc.load_task(source, model, **options)).clean.tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("bare_answer_spacing.csv", {}, [1.815, 7.809, 2.825]),
        ("answer_after_markup.csv", {}, [0.426, 2.678]),
        (
            "ids_of_another_tokenizer.csv",
            {"columns": {"answer": "answer", "wrong_answer": "wrong_answer"}},
            [2.409, 1.989, 3.196],
        ),
        ("year_in_correct_idx.csv", {"metric": "greater-than"}, [0.888]),
        (
            "binary_label_other_id_columns.csv",
            {
                "columns": {
                    "answer_ids": "clean_answer_idx",
                    "wrong_answer_ids": "corrupted_answer_idx",
                }
            },
            [1.755],
        ),
        ("prompts_as_span_lists.csv", {}, [4.230]),
        (
            "nested_counterfactual.jsonl",
            {
                "columns": {
                    "clean": "prompt",
                    "corrupt": "s2_io_flip_counterfactual.prompt",
                    "answer": "metadata.indirect_object",
                    "wrong_answer": "metadata.subject",
                }
            },
            [2.621],
        ),
    ],
)
def test_reported_files_give_their_reference_values(gpt2, name, options, expected):
    found = clean_metric(gpt2, tiny.shared(f"inputs/{name}"), **options)
    assert found == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("clean", "corrupt", "answers", "spelt"),
    [
        ("We met the boys'", "We met the cats'", ("mother", "owner"), [" mother", " owner"]),
        ("I really don'", "I really isn'", ("t", "s"), ["t", "s"]),
        ("2 4 6 8", "1 3 5 7", ("10", "9"), [" 10", " 9"]),
        ("It costs $2.", "It costs $3.", ("50", "99"), ["50", "99"]),
        ("<i>red</i> <i>", "<i>big</i> <i>", ("blue", "small"), ["blue", "small"]),
        ("a.x = 1; b.y = 2; a.", "a.y = 1; b.x = 2; a.", ("x", "y"), ["x", "y"]),
        ("?page=home&mode=", "?page=shop&mode=", ("edit", "view"), ["edit", "view"]),
        ("x = 1\ny =", "x = 2\ny =", ("x", "z"), [" x", " z"]),
        ('He said "', 'She said "', ("No", "Yes"), ["No", "Yes"]),
        ("It rained. Then", "It snowed. Then", ("he", ","), [" he", ","]),
        ("It was in", "It was at", ("17", "18"), [" 17", " 18"]),
        ("We flew to\n", "We went to\n", (" Paris", " Rome"), [" Paris", " Rome"]),
    ],
)
def test_the_model_settles_a_space_that_the_text_leaves_open(gpt2, clean, corrupt, answers, spelt):
    row = {"clean": clean, "corrupt": corrupt, "answer": answers[0], "wrong_answer": answers[1]}
    read = sc.load_task([row], gpt2).pairs[0].row
    assert read["answers"] + read["wrong_answers"] == spelt


def test_ids_of_another_tokenizer_are_refused(gpt2):
    own = {"correct_idx": gpt2.encode(" Mary")[1], "incorrect_idx": gpt2.encode(" John")[1]}
    foreign = {"correct_idx": 21093, "incorrect_idx": 36114}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sc.load_task([ROW | own], gpt2).pairs == sc.load_task([PROMPTS | own], gpt2).pairs
    with pytest.raises(sc.InputError, match=r"not 'Mary'.*another tokenizer"):
        sc.load_task([ROW | foreign], gpt2, skip_invalid=True)
    with pytest.raises(sc.InputError, match=r"id 0 is '!' for GPT-2, not 'Mary'"):
        sc.load_task([ROW | own | {"correct_idx": 0}], gpt2)
    with pytest.raises(sc.InputError, match=r"wildly unlikely.*force=True"):
        sc.load_task([PROMPTS | foreign], gpt2)
    assert sc.load_task([PROMPTS | foreign], gpt2, force=True).pairs[0].answers == (21093,)


def test_the_reported_file_of_pythias_ids_is_refused(gpt2):
    with pytest.raises(sc.InputError, match="another tokenizer"):
        sc.load_task(tiny.shared("inputs/pythia_ids_ioi.csv"), gpt2)


@pytest.mark.slow
def test_an_answer_after_a_chat_models_tag_has_no_space():
    model = sc.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    found = clean_metric(model, tiny.shared("inputs/chat_answer_after_tag.csv"))
    assert found == pytest.approx([0.487], abs=2e-3)


def test_a_korean_word_gets_its_space(gpt2):
    clean = "나는 학교에 간다. 너는 학교에 간다. 나는 학교에"
    row = {
        "clean": clean,
        "corrupt": clean.replace(".", "!", 1),
        "answer": "간다",
        "wrong_answer": "왔다",
    }
    (pair,) = sc.load_task([row], gpt2, answer_tokens="first").pairs
    wanted = gpt2.encode(f"{clean} 간다")
    assert [*pair.clean, *pair.answers] == wanted[: len(pair.clean) + 1]


@pytest.mark.parametrize("answer", ["Ljubljana", "the city of Paris", "smalll"])
def test_a_typed_answer_of_several_tokens_is_refused(gpt2, answer):
    with pytest.raises(sc.InputError, match="tokens, not one"):
        sc.trace(gpt2, "The capital of France is", "The capital of Italy is", answer, "Rome")


def test_sentencepiece_has_the_same_spaces_as_gpt2():
    words = Tokenizer(models.BPE(unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    words.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>"], show_progress=False)
    words.train_from_iterator(["a We You flew to San Diego Jose"], trainer)
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")
    model = sc.load_model(tiny.hf_model("llama"), tokenizer=tokenizer)

    ids = tokenizer.convert_tokens_to_ids(["▁Diego", "▁Jose"])
    row = {"clean": "We flew to ", "corrupt": "You flew to "}
    with pytest.warns(UserWarning, match="trailing space"):
        task = sc.load_task([row | {"correct_idx": ids[0], "incorrect_idx": ids[1]}], model)
    assert model.labels(task.pairs[0].clean[1:]) == [" We", " flew", " to"]
    row = {"clean": "We flew to", "corrupt": "You flew to", "answer": "San Diego"}
    task = sc.load_task([row | {"wrong_answer": "San Jose"}], model, answer_tokens="first")
    assert task.to_frame().loc[0].tolist() == [
        "We flew to San",
        "You flew to San",
        [" Diego"],
        [" Jose"],
    ]


@pytest.mark.parametrize("text", ["“so”", "a 😀", "Привет", "猫 = cat, 犬 = dog"])
def test_each_token_has_a_label_that_shows_its_character(gpt2, text):
    ids = gpt2.encode(text)[1:]
    labels = sc.head_patterns(gpt2, text, [(0, 0)]).tokens[1:]
    assert len(set(zip(labels, ids, strict=True))) == len(set(labels))
    assert set(text) <= set("".join(labels))
    assert "\N{REPLACEMENT CHARACTER}" not in "".join(labels + gpt2.pieces(ids))
    with warnings.catch_warnings(action="error"):  # of a glyph that no font has
        sc.plot(sc.head_patterns(gpt2, text, [(0, 0)])).draw_without_rendering()


def test_a_relation_may_be_a_file_of_plain_pairs(gpt2, tmp_path):
    pairs = [["Spain", "Madrid"], ["Japan", "Tokyo"], ["Greece", "Athens"]]
    (tmp_path / "capitals.json").write_text(json.dumps(pairs, indent=1))
    from_file, from_list = (
        sc.relation_scores(gpt2, source, [(9, 8)]) for source in (tmp_path / "capitals.json", pairs)
    )
    assert from_file["score"].tolist() == from_list["score"].tolist() == [1]


def test_a_year_in_the_answer_column_means_greater_than(gpt2):
    row = {"clean": "From 1733 to 17", "corrupt": "From 1701 to 17"}
    task = sc.load_task([row | {"correct_idx": "33"}], gpt2, metric="greater-than")
    assert task.pairs == sc.load_task([row | {"label": 33}], gpt2).pairs
    with pytest.raises(sc.InputError, match="metric='greater-than'"):
        sc.load_task([row | {"correct_idx": "33"}], gpt2)


@pytest.mark.parametrize("label", [{}, {"label": 1}])
def test_answers_under_other_names_get_the_columns_to_give(label):
    with pytest.raises(
        sc.InputError, match=r"columns={'answer_ids': 'good_idx', 'wrong_answer_ids"
    ):
        sc.load_task([PROMPTS | {"good_idx": 7, "bad_idx": 8} | label], tiny.load())


def test_lists_of_spans_are_joined_and_nested_fields_can_be_named():
    model, expected = tiny.load(), sc.load_task([ROW], tiny.load()).pairs
    for spelling in (list, repr):
        spans = {name: spelling([text[:9], text[9:]]) for name, text in PROMPTS.items()}
        with pytest.warns(UserWarning, match="were joined"):
            assert sc.load_task([ROW | spans], model).pairs == expected
    nested = {"text": ROW["clean"], "other": {"Text": ROW["corrupt"]}, "a": {"b": ROW}}
    columns = {"clean": "text", "corrupt": "other.Text"}
    columns |= {name: f"a.b.{name}" for name in ("answer", "wrong_answer")}
    assert sc.load_task([nested], model, columns=columns).pairs == expected


@pytest.mark.parametrize(
    "note", ["café ".encode() + b"\xa3", "Привет".encode("cp1251")], ids=["mixed", "Cyrillic"]
)
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_bytes_that_would_be_misread_are_refused(tmp_path, mark, note):
    table = pd.DataFrame([ROW | {"note": "X"}]).to_csv(index=False).encode()
    (tmp_path / "a.csv").write_bytes(mark + table.replace(b"X", note))
    with pytest.raises(sc.InputError, match="Save it as UTF-8"):
        sc.load_task(tmp_path / "a.csv", tiny.load())


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"]
)
def test_any_text_reads_back_and_a_guess_is_named(tmp_path, encoding):
    rng, words = random.Random(0), ["The", "x=$y{}<>|", "\n", "café", "£5", "€", "“a”", "ñ", "½"]
    words += (
        ["東京", "Привет", "😀", "Ġ", "∑≤→"] if encoding in ("utf-8", "utf-8-sig", "utf-16") else []
    )
    for _ in range(60):
        text = "clean,é," + " ".join(rng.choices(words, k=rng.randint(1, 40)))
        (tmp_path / "a").write_bytes(text.encode(encoding))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert files.read_text(tmp_path / "a") == text
        assert len(caught) == (encoding == "cp1252")


def test_answers_of_several_tokens_are_compared_where_they_differ(gpt2):
    row = {"clean": "The city of Albany is in", "corrupt": "The city of Newark is in"}
    row |= {"answer": "New York", "wrong_answer": "New Jersey"}
    with pytest.raises(sc.InputError, match='answer_tokens="first"'):
        sc.load_task([row], gpt2)
    (pair,) = sc.load_task([row], gpt2, answer_tokens="first").pairs
    assert gpt2.pieces(pair.clean[-1:] + pair.corrupt[-1:]) == [" New", " New"]
    assert gpt2.pieces(pair.answers + pair.wrong_answers) == [" York", " Jersey"]
    with pytest.raises(sc.InputError, match="also a wrong answer"):
        sc.load_task([row | {"wrong_answer": "New"}], gpt2, answer_tokens="first")


def test_a_table_of_texts_is_measured_by_its_rows():
    texts = [row[0] for row in tiny.ROWS]
    frame = pd.DataFrame({"id": [1, 2, 3], "text": texts})
    assert sc.measure(tiny.load(), frame) == sc.measure(tiny.load(), texts)
    with pytest.raises(sc.InputError, match="column named text"):
        sc.measure(tiny.load(), frame[["id"]])


def test_a_text_file_says_how_it_was_split(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("line\n" * 500 + "\n" + "line\n" * 500)
    assert len(list(read_texts(tmp_path / "a.txt"))) == 2
    assert "Read 2 passages from the 1,001 lines" in capsys.readouterr().err


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that reached the tokenizer."""
    lengths, kind = [], type(tiny.tokenizer())
    real = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda self, text, **k: lengths.append(len(text)) or real(self, text, **k)
    )
    return lengths


def test_only_what_is_used_is_tokenised(tokenised):
    model = tiny.load()
    rows = [ROW | {"number": number} for number in range(20_000)]
    chosen = sorted(random.Random(3).sample(range(20_000), 20_000)[:20])
    assert [pair.row["number"] for pair in sc.load_task(rows, model, 20, 3).pairs] == chosen
    assert len(tokenised) < 400
    passage = ROW["clean"] * 170_000
    assert sc.measure(model, [passage]) == sc.measure(model, [passage[:2000]])
    with pytest.raises(sc.InputError, match="context window"):
        sc.load_task([ROW | {"clean": passage}], model)
    assert max(tokenised) < 10_000


def test_too_many_rows_are_refused_before_they_are_all_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 50)
    (tmp_path / "a.csv").write_text("clean,corrupt\n" + "a,b\n" * 100 + 'never,"reached')
    with pytest.raises(sc.InputError, match="over the limit"):
        sc.load_task(tmp_path / "a.csv", tiny.load())
    with pytest.raises(sc.InputError, match="over the limit"):
        sc.load_task("ioi", tiny.load(), n=10**9)


def test_a_relation_with_other_column_names_is_refused_by_those_names():
    relation = pd.DataFrame({"country": ["a", "b"], "capital": ["c", "d"]})
    message = "has the columns country, capital. It needs the columns source and target"
    with pytest.raises(sc.InputError, match=message):
        sc.relation_scores(tiny.load(), relation)


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ({"colour": "red"}, {}, "a single object, keyed by fruit0, .* and 1,988 more. Give a list"),
        ("red", {}, "a single object, keyed by fruit0"),
        ("red", {"columns": {"clean": "prompt"}}, "no column 'prompt'.* and 1,988 more"),
    ],
)
def test_a_file_keyed_by_entity_is_refused_briefly(tmp_path, value, options, message):
    (path := tmp_path / "fruit.json").write_text(
        json.dumps({f"fruit{n}": value for n in range(2000)})
    )
    with pytest.raises(sc.InputError, match=message) as refusal:
        sc.load_task(path, tiny.load(), **options)
    assert len(str(refusal.value)) < len(str(path)) + 400
