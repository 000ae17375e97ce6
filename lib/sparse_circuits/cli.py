"""The `sparse-circuits` command. Each subcommand imports what it needs, so `--help` is instant."""

import argparse
import contextlib
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import __version__
from .support.errors import InputError, NotebookError, refuse_unless

RUNS = "runs"  # holds a new folder for each command that is given no --out


def _figures(args: argparse.Namespace) -> None:
    from .notebook.plan import plan

    planned = plan(args.names, args.preset, args.out, args.parameter)

    from .notebook.execute import check_feasible, describe_plan, download, execute
    from .support.atomic import writable_folder

    if args.dry_run:
        print(describe_plan(planned))
        return
    for parameters in planned.values():
        writable_folder(parameters["out"])
    check_feasible(planned)
    download(planned)
    for name, parameters in planned.items():
        execute(name, parameters)


def _sparsify(args: argparse.Namespace) -> None:
    from .models.load import load_model
    from .support.atomic import writable_folder
    from .support.runtime import say
    from .train.folder import read_run, resumed_settings
    from .train.loop import Options
    from .train.recipe import make_recipe
    from .train.sparsify import train_stage, train_stages
    from .train.stages import read_stages

    flags = ("density", "loss_gap", "steps", "gate", "context", "rehearse", "seed")
    settings: dict[str, Any] = {k: v for k in flags if (v := getattr(args, k)) is not None}
    if args.full:
        settings["rank"] = None
    for key, text in args.set:
        settings[key] = text
        with contextlib.suppress(ValueError):
            settings[key] = json.loads(text)
    make_recipe(resumed_settings(read_run(Path(args.out).expanduser()), settings))
    if args.recipe and settings:
        raise InputError("--recipe sets everything. Copy its file and edit that, or leave it out.")
    stages = read_stages(args.recipe) if args.recipe else None
    options = {k: v for k in vars(Options()) if (v := getattr(args, k)) is not None}
    if args.dry_run:
        from .notebook.execute import describe_training

        record = stages or {"stages": [settings], "options": {}}
        record["options"] |= options
        print(describe_training(args.model, record, args.device, args.dtype))
        return
    folder = writable_folder(args.out)

    dense = load_model(args.model, device=args.device, dtype=args.dtype)
    options |= {name: getattr(args, name) for name in ("init", "text", "validation")}
    if stages:
        folder = train_stages(dense, stages, folder, **options)
    else:
        train_stage(dense, folder, **options, **settings)
    say(f"The sparse model is in {folder}.")


def _loading(args: argparse.Namespace) -> dict[str, Any]:
    return {"device": args.device, "dtype": args.dtype, "context": args.context}


def _task(args: argparse.Namespace, model: Any) -> Any:
    from .tasks.read import load_task

    options = {"metric": args.metric, "columns": dict(args.column), "bos": not args.no_bos}
    options |= {"answer_tokens": args.answer_tokens, "skip_invalid": args.skip_invalid}
    options |= {"force": args.force}
    return load_task(args.task, model, args.n, args.seed, **options)


def _check(args: argparse.Namespace) -> None:
    from .analyses.score_task import score_task
    from .models.load import load_model

    model = load_model(args.model, **_loading(args))
    scores = score_task(model, _task(args, model))
    print(f"pairs:          {len(scores.clean)}\naccuracy:       {scores.accuracy:.3f}")
    print(f"clean metric:   {scores.clean.mean():.4f}\ncorrupt metric: {scores.corrupt.mean():.4f}")
    refuse_unless(
        args.force, scores.warnings or [*filter(None, [scores.nothing_to_explain("corrupt")])]
    )


def _prepare_output(args: argparse.Namespace, name: str) -> Path:
    """The folder of `--out`, or the one in which a new folder will be made."""
    from .notebook.publish import check_free
    from .support.atomic import writable_folder

    folder = writable_folder(args.out or RUNS)
    if args.out:
        check_free(folder, name, has_page=name == "trace")
    return folder


def _output(args: argparse.Namespace, command: str) -> tuple[Path, dict[str, Any]]:
    """Where the finished figure goes, and the parameters to record with it."""
    from .support.atomic import new_folder

    folder = Path(args.out).expanduser() if args.out else new_folder(RUNS, command)
    return folder, {key: value for key, value in vars(args).items() if key != "run"}


def _compare(args: argparse.Namespace) -> None:
    import pandas as pd

    from .analyses.compare import compare
    from .models.load import load_pair
    from .notebook.prose import caption, price, protocol_notes
    from .notebook.publish import provenance, publish
    from .plots import plot
    from .support import ranks
    from .support.checks import Share, validated

    validated(Share, args.threshold, "--threshold")
    folder = _prepare_output(args, "explained_effect")
    cache = args.cache or folder / "cache"
    models = load_pair(args.model_a, args.model_b, precision=args.precision, **_loading(args))
    names = ("threshold", "ranking", "ablation", "grid", "seed", "force")
    options = {name: getattr(args, name) for name in names}
    result = compare(*models, _task(args, models[0]), cache=cache, **options)
    cost = {"text": "The loss was not measured."} if args.no_loss else price(*models, cache)
    if not ranks.is_first():
        return
    figure = plot([result], caption=caption([result], [cost["text"], *protocol_notes([result])]))
    headline = {"panels": {result.title: result.summary() | {"price": cost}}}
    out, parameters = _output(args, "compare")
    sources = [provenance(model) for model in models]
    publish("explained_effect", out, figure, result.to_frame(), headline, parameters, sources)
    table = pd.DataFrame([curve.summary(args.threshold) for curve in result.curves])
    print(table.round(3).to_string(index=False), result, cost["text"], sep="\n")
    for curve in result.curves:
        heads = curve.heads(args.threshold).itertuples()
        named = ", ".join(f"{h.layer}.{h.head} ({h.share:.0%})" for h in heads)
        print(f"Heads of {curve.model}, with the share of prompts that keep each: {named}")
    print(f"Wrote {out / 'explained_effect'}.*")


def _trace(args: argparse.Namespace) -> None:
    from .analyses.profiles import profile_heads
    from .analyses.trace_results import Trace
    from .analyses.traces import trace
    from .models.load import load_model
    from .notebook.publish import provenance, publish_traces

    if args.clean is not None and args.corrupt is None:
        raise InputError("--clean goes with --corrupt. For a prompt with no twin, use --prompt.")
    _prepare_output(args, "trace")
    prompt, corrupt = args.prompt if args.clean is None else args.clean, args.corrupt
    if args.chat:
        prompt, corrupt = (
            text and [{"role": "user", "content": text}] for text in (prompt, corrupt)
        )
    names = ("vary", "threshold", "tolerance", "texts", "ablation", "seed", "force")
    options = {name: getattr(args, name) for name in names}
    traces, sources, profiles = [], [], []
    for name in args.models:
        model = load_model(name, **_loading(args))
        found = trace(model, prompt, corrupt, args.answer, args.wrong_answer, **options)
        # An answer of several tokens gives several traces.
        traces += [found] if isinstance(found, Trace) else [t for t in found if t is not None]
        sources.append(provenance(model))
        print(found.describe(), end="\n\n", flush=True)
        if args.profiles:
            profiles.append(profile_heads(model, args.texts))
    if not traces:
        raise InputError("There is nothing to draw. Choose another answer, or give none.")
    out, parameters = _output(args, "trace")
    publish_traces("trace", out, traces, parameters, sources, profiles)
    print(f"Wrote {out / 'trace'}.*. Open {out / 'trace.html'} in a browser to click through it.")


def _doctor(args: argparse.Namespace) -> None:
    from . import doctor
    from .support import ranks
    from .support.runtime import device_name, pick_device, say

    say(f"Checking {device_name(pick_device(args.device))} against the CPU in float64.")
    table, is_healthy = doctor.examine(args.device)
    if ranks.is_first():
        print(table.to_string())
    for precision in ("exact", "fast") if args.time else ():
        seconds = doctor.time_patching(args.time, args.device, precision)
        job = f"Patching every head of a random {args.time} model, {precision}"
        say(f"{job}: {seconds:.2f} seconds a prompt.")
    if not is_healthy:
        raise InputError("Some checks failed. Use --device cpu, or a dtype whose checks all pass.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparse-circuits",
        description="Do transformers with very few attention edges have smaller circuits?",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    pair: dict[str, Any] = {"nargs": 2, "action": "append", "default": []}

    def command(run: Any, about: str, *parents: argparse.ArgumentParser) -> Any:
        sub = commands.add_parser(
            run.__name__[1:], help=about, description=about, parents=parents, allow_abbrev=False
        )
        sub.set_defaults(run=run)
        return sub.add_argument

    loading = argparse.ArgumentParser(add_help=False)
    loading.add_argument("--device", default="auto", help="auto, cpu, cuda or mps")
    loading.add_argument("--dtype", default="float32", help="float32 or bfloat16")

    using = argparse.ArgumentParser(add_help=False, parents=[loading])
    using.add_argument(
        "--context", type=int, help="let a sparse model go past its trained length, to this many"
    )

    reading = argparse.ArgumentParser(add_help=False)
    add = reading.add_argument
    add("-n", "--n", type=int, help="prompt pairs (default: 20 built in, or all of a file)")
    add("--seed", type=int, default=0)
    add("--metric", help="logit-diff, logit-margin, log-sum-exp, prob-diff or kl")
    add("--answer-tokens", default="one", help="one, or first to take answers of several tokens")
    add("--column", metavar=("OURS", "YOURS"), help="map a column name", **pair)
    add("--no-bos", action="store_true", help="add no beginning-of-sequence token")
    add("--skip-invalid", action="store_true", help="skip the rows that would be refused")
    add("--force", action="store_true", help="go on even if a model cannot do the task")

    add = command(_figures, "execute notebooks and keep their figures")
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help="shipped notebooks or .ipynb files (default: the three figures)",
    )
    add("--preset", default="quick", help="quick, full or paper")
    add("--out", metavar="DIR", help="output folder (default: the preset's)")
    add("-p", "--parameter", metavar=("KEY", "VALUE"), help="set a notebook parameter", **pair)
    add("--dry-run", action="store_true", help="only list the work, and each model's memory")

    add = command(_sparsify, "post-train a model; the same command resumes", loading)
    add("model", metavar="MODEL")
    add("--out", metavar="DIR", required=True)
    add(
        "--density",
        type=float,
        help="share of attention edges to leave open on 64 tokens (default: 0.003)",
    )
    add("--loss-gap", type=float, help="aim for this many nats above dense instead")
    add("--steps", type=int)
    add("--init", metavar="ADAPTER", help="continue from this adapter")
    add("--recipe", help="run the stages of a shipped recipe or a recipe file")
    add("--gate", help="budget or paper")
    add("--full", action="store_true", help="fine-tune in full, not with a LoRA")
    add("--text", metavar="FILE", help="text or JSONL (default: sampled from the model)")
    add("--context", type=int, help="tokens in a long row (default: 256)")
    add("--rehearse", nargs="+", metavar="SKILL", help="mix in sentences that use these skills")
    add("--seed", type=int)
    add("--set", metavar=("KEY", "VALUE"), help="any other setting of the recipe", **pair)
    add(
        "--recompute",
        action="store_true",
        default=None,
        help="save memory by activation checkpointing",
    )
    add("--accumulate", type=int, metavar="PARTS", help="run each batch in parts")
    add("--checkpoint-every", type=int, metavar="STEPS", help="default: 25")
    add("--validate-every", type=int, metavar="STEPS", help="log the validation loss")
    add("--validation", metavar="FILE", help="text to measure on (default: the shipped text)")
    add("--dry-run", action="store_true", help="only estimate arithmetic, memory and time")

    add = command(_compare, "draw the explained effect of two models", using, reading)
    add("model_a", metavar="MODEL_A")
    add("model_b", metavar="MODEL_B")
    add("--task", metavar="NAME_OR_FILE", required=True)
    add("--out", metavar="DIR", help="default: a new folder, runs/compare-N")
    add("--cache", metavar="DIR", help="for results as they come (default: OUT/cache, runs/cache)")
    add("--threshold", type=float, default=0.9)
    add("--ranking", default="per-prompt", help="per-prompt, signed, iterative, random or gradient")
    add("--ablation", default="corrupt", help="corrupt, mean, position-mean or zero")
    add("--grid", type=int, help="evaluate about this many k, then refine the crossing")
    add("--precision", default="exact", help="fast, exact, or auto for fast where that pays")
    add("--no-loss", action="store_true", help="skip measuring the models' density and loss")

    add = command(_trace, "draw the attention edges that explain one prediction", using)
    add("models", nargs="+", metavar="MODEL")
    prompts = commands.choices["trace"].add_mutually_exclusive_group(required=True).add_argument
    prompts("--prompt", metavar="TEXT", help="the text whose next token is explained")
    prompts("--clean", metavar="TEXT", help="the same, for a prompt that has a twin")
    add("--corrupt", metavar="TEXT", help="a twin: as many tokens, with another answer")
    add("--answer", help="default: the whole prediction, or with a twin the top token")
    add("--wrong-answer", help="default: none, or with a twin its top token")
    add("--seed", type=int, default=0, help="of the search's draws")
    add("--vary", nargs="+", metavar="WORD", help="explain only what depends on these words")
    add("--chat", action="store_true", help="give the text to a chat model, as the user's message")
    add("--threshold", type=float, default=0.9)
    add("--tolerance", type=float, default=0.15, help="nats from the whole model (default: 0.15)")
    add("--texts", metavar="FILE", help="ordinary text to put in place of the varied words")
    add("--profiles", action="store_true", help="let the page say what each head does elsewhere")
    add("--ablation", default="corrupt", help="with a twin: corrupt, or zero for all it computes")
    add("--out", metavar="DIR", help="default: a new folder, runs/trace-N")
    add("--force", action="store_true", help="go on even if the corrupt prompt keeps the answer")

    add = command(_check, "read a task and score a model on it", using, reading)
    add("task", metavar="NAME_OR_FILE")
    add("--model", default="gpt2")

    add = command(_doctor, "check every analysis on this machine, with no network")
    add("--device", default="auto", help="auto, cpu, cuda or mps")
    add("--time", choices=["gpt2", "7b"], help="also time patching on a random model of this size")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):  # a prompt may have letters that a console lacks
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    args = _parser().parse_args(argv)

    from .support.runtime import show_warnings_plainly

    show_warnings_plainly()
    try:
        args.run(args)
    except (InputError, NotebookError) as error:
        print(f"sparse-circuits: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("\nsparse-circuits: stopped. The same command resumes.", file=sys.stderr)
        return 130
    return 0
