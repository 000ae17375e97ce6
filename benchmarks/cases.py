"""What `calls.py` times. Unless a case says otherwise, prompts have 15 tokens, in dense GPT-2."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers

import sparse_circuits as sc
from peer import Lens, Plain
from sparse_circuits.models.sources import resolve
from sparse_circuits.notebook.explorer import Explorer
from sparse_circuits.support.files import DATA
from sparse_circuits.support.texts import read_texts
from timing import ioi_of_length


class Case(NamedTuple):
    call: str
    input: str
    ours: Callable[[], Any]
    peers: Mapping[str, Callable[[], Any]] = {}
    tolerance: float | None = 2e-3  # within which a peer's result equals ours
    interface: str = "Python"


DENSE = sc.load_model("gpt2")
SPARSE = sc.load_model("sparse-gpt2", base=DENSE)
MODELS = {"dense": DENSE, "sparse": SPARSE}
PLAIN, LENS = Plain(DENSE), Lens(DENSE)
IOI = ioi_of_length(DENSE, 15, 64)
TEXTS = list(read_texts(None))
LONG = DENSE.encode(next(read_texts(DATA / "evaluation_long.jsonl")))
# The first three passages give the prompts that are traced. The word is the seventh token.
PROMPTS, WORD = [DENSE.tokenizer.decode(DENSE.encode(text)[1:15]) for text in TEXTS[:3]], [7]


def prompts(count: int) -> str:
    return "1 prompt" if count == 1 else f"{count} prompts"


def peers(method: str, *arguments: Any) -> dict[str, Callable[[], Any]]:
    return {peer.name: partial(getattr(peer, method), *arguments) for peer in (PLAIN, LENS)}


def loading() -> Iterator[Case]:
    source, revision = resolve("gpt2")

    def theirs() -> None:
        for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
            kind.from_pretrained(source, revision=revision)

    yield Case("load_model", "dense", partial(sc.load_model, "gpt2"), {PLAIN.name: theirs}, None)
    yield Case("load_model", "sparse", partial(sc.load_model, "sparse-gpt2"))
    for count in (20, 2000):
        yield Case("load_task", prompts(count), partial(sc.load_task, "ioi", DENSE, count))


def running() -> Iterator[Case]:
    def run(ids: torch.Tensor) -> Any:
        return sc.run(DENSE, ids).logits.cpu()

    def their_run(ids: torch.Tensor) -> Any:
        return PLAIN.hf(ids, use_cache=False).logits[0].cpu()

    def generate(ids: torch.Tensor, count: int) -> Any:
        return DENSE.encode(DENSE.generate(ids, count))

    def their_generate(ids: torch.Tensor, count: int) -> Any:
        text = PLAIN.hf.generate(ids, max_new_tokens=count, do_sample=False, pad_token_id=0)
        return DENSE.encode(DENSE.tokenizer.decode(text[0, ids.shape[1] :]))

    def loss(texts: list[str]) -> float:
        return sc.measure(DENSE, texts, context=32).loss

    def their_loss(texts: list[str]) -> float:
        ids = torch.tensor([DENSE.encode(text)[:32] for text in texts], device=DENSE.device)
        logits = PLAIN.hf(ids, use_cache=False).logits[:, :-1]
        return float(F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()))

    def case(call: str, size: str, ours: Any, theirs: Any, *given: Any) -> Case:
        return Case(call, size, partial(ours, *given), {PLAIN.name: partial(theirs, *given)})

    ids = torch.tensor([LONG], device=DENSE.device)
    for length in (15, 200):
        yield case("run", f"{length} tokens", run, their_run, ids[:, :length])
    for count in (10, 100):
        yield case("generate", f"{count} new tokens", generate, their_generate, ids[:, :15], count)
    for count in (4, 64):
        yield case("measure", f"{count} texts of 32 tokens", loss, their_loss, TEXTS[:count])


def patching() -> Iterator[Case]:
    def score(task: Any, *edits: Any) -> Any:
        scores = sc.score_task(DENSE, task, edits)
        return [scores.clean, scores.corrupt]

    def values(call: Any, model: Any, task: Any, **options: Any) -> Any:
        return call(model, task, **options).values

    edit = sc.patch("z", 9, 9, pos="last", source="corrupt")
    for task in (IOI[:4], IOI):
        size = prompts(len(task))
        yield Case("score_task", size, partial(score, task), peers("score", task))
        edited = partial(score, task, edit)
        yield Case("score_task, one edit", size, edited, peers("score", task, (9, 9)))
    for name in ("patch_heads", "patch_paths", "patch_layers"):
        for task in (IOI[:1], IOI[:4]):
            ours = partial(values, getattr(sc, name), DENSE, task)
            yield Case(name, prompts(len(task)), ours, peers(name, task))
    fast = replace(DENSE, precision=sc.load_model("gpt2", precision="fast").precision)
    for task in (IOI[:1], IOI[:4]):
        size = prompts(len(task))
        yield Case("patch_heads, fast", size, partial(sc.patch_heads, fast, task))
        yield Case("patch_heads, sparse", size, partial(sc.patch_heads, SPARSE, task))


def on_tasks() -> Iterator[Case]:
    graph, force = sc.attribute_edges(DENSE, IOI[:2]), {"force": True}
    calls = {
        "explained_effect": partial(sc.explained_effect, DENSE, grid=32, **force),
        "compare": partial(sc.compare, DENSE, SPARSE, grid=32, **force),
        "attribute_edges": partial(sc.attribute_edges, DENSE),
        "evaluate_circuit": partial(sc.evaluate_circuit, DENSE, circuit=graph.top(800), **force),
        "faithfulness_curve": partial(sc.faithfulness_curve, DENSE, graph=graph, **force),
        "mib_scores": partial(sc.mib_scores, DENSE, graph=graph, **force),
    }
    for name, call in calls.items():
        for task in (IOI[:1], IOI[:4]):
            yield Case(name, prompts(len(task)), partial(call, task))
    for count in (2, 16):
        ours = partial(sc.skills, DENSE, None, ["ioi", "agreement"], count)
        yield Case("skills", f"2 skills, {count} prompts each", ours)


def on_texts_and_weights() -> Iterator[Case]:
    for count in (1, 3):
        yield Case("mediation", prompts(count), partial(sc.mediation, DENSE, PROMPTS[:count]))
    for count in (4, 64):
        ours = partial(sc.profile_heads, DENSE, TEXTS[:count])
        yield Case("profile_heads", f"{count} texts of 64 tokens", ours)
    for length in (15, 200):
        ours = partial(sc.head_patterns, DENSE, DENSE.tokenizer.decode(LONG[1:length]), [(5, 5)])
        yield Case("head_patterns", f"{length} tokens", ours)
    for size, heads in (("1 head", [(6, 0)]), ("4 heads", [(6, head) for head in range(4)])):
        yield Case("head_statistics", size, partial(sc.head_statistics, DENSE, heads))
        ours = partial(sc.relation_scores, DENSE, "country-capital", heads)
        yield Case("relation_scores", size, ours)
    yield Case("salient_tokens", "1 head", partial(sc.salient_tokens, DENSE, (6, 0)))
    yield Case("control", "a random mask", partial(sc.control, DENSE, "random", 0.01))

    def train(steps: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            sc.sparsify(DENSE, folder, steps=steps, context=64, validation=TEXTS[:2])

    for steps in (2, 8):
        yield Case("sparsify", f"{steps} steps of 640 tokens", partial(train, steps))


def tracing() -> Iterator[Case]:
    found = {}

    def trace(model: Any, prompt: str, vary: Any) -> None:
        found["last"] = sc.trace(model, prompt, vary=vary)

    for kind, model in MODELS.items():
        for varied, vary in (("one word", WORD), ("whole", None)):
            for number, prompt in enumerate(PROMPTS, 1):
                ours = partial(trace, model, prompt, vary)
                yield Case(f"trace, {kind}", f"{varied}, passage {number}", ours)
    yield Case("trace, then decoy", "sparse", lambda: sc.decoy(SPARSE, found["last"]))
    yield Case("trace, then plot", "sparse", lambda: sc.plot(found["last"]).canvas.draw())
    yield Case("trace, then view", "sparse", lambda: sc.view(found["last"])._repr_mimebundle_())

    swapped = sc.load_task("ioi", DENSE, 18, corruption="subject swapped")

    def mechanism() -> None:
        sc.trace(SPARSE, swapped[:2]).mechanism().test(SPARSE, swapped[2:])

    yield Case("mechanism, and its test", "sparse, 2 and 16 prompts", mechanism)


class UntilRough(Explorer):
    """An explorer that ends its work once it shows a rough trace."""

    def _search_side(self, scene: Any, side: int, is_rough: bool) -> None:
        if is_rough:
            super()._search_side(scene, side, is_rough)

    def _profile(self, scene: Any, side: int) -> None:
        pass


def interfaces() -> Iterator[Case]:
    def command(*words: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            program = Path(sys.executable).with_name("sparse-circuits")
            subprocess.run([program, *words], cwd=folder, check=True, capture_output=True)

    for name, size, words in (
        ("trace", "sparse, whole, passage 1", ["sparse-gpt2", "--prompt", PROMPTS[0]]),
        (
            "compare",
            "4 prompts of IOI",
            ["gpt2", "sparse-gpt2", "--task", "ioi", "-n", "4", "--no-loss"],
        ),
        ("check", "IOI", ["ioi", "--model", "gpt2"]),
    ):
        yield Case(name, size, partial(command, name, *words), interface="command")

    settings = {"threshold": 0.9, "seed": 0, "force": False, "cache": None}

    def first_trace(model: Any, vary: Any) -> None:
        explorer = UntilRough(lambda _: [model], [], settings.copy)
        explorer.trace(PROMPTS[0], vary=vary)
        explorer.wait()
        assert explorer.traces

    for kind, model in MODELS.items():
        for varied, vary in (("one word", WORD), ("whole", None)):
            ours = partial(first_trace, model, vary)
            yield Case("first rough trace", f"{kind}, {varied}", ours, interface="explorer")


def cases() -> Iterator[Case]:
    for group in (loading, running, patching, on_tasks, on_texts_and_weights, tracing, interfaces):
        yield from group()
