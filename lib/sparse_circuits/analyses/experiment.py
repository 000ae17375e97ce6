"""An experiment: a model on a task, under an ablation. It records the runs that methods work on.

An ablation says what takes the place of a part's output when that part is left out:

    corrupt        its output on the corrupt prompt
    mean           its mean output over the reference's corrupt prompts and their positions
    position-mean  its mean output at that position, over those of the same template and length
    zero           zeros

BOS is the same in every prompt, so it is neither averaged nor ablated. The direction `noise` runs
the clean prompt. `denoise` runs the corrupt one, and takes replacements from the clean one.
"""

import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..core.network import EVERY, Network
from ..core.sites import Hooks
from ..models.kernels import in_bfloat16, with_packed_weights
from ..models.model import Model
from ..models.plain import Plain
from ..support.checks import PathLike
from ..support.errors import InputError, refuse_unless, warn
from ..support.runtime import analysis, bar, batch_size
from ..tasks.task import CLEAN, CORRUPT, Pair, Task, at_last, check_fit, stack_pairs
from .cache import Arrays, as_array, map_items, stacked
from .runs import Run
from .scores import Scores

AblationName = Literal["corrupt", "mean", "position-mean", "zero"]
Direction = Literal["noise", "denoise"]
AVERAGED_TOKENS = 512  # in one batch; fixed, so that a mean's rounding never depends on memory


class Experiment:
    """`plain` takes the plain path. `packs` copies the weights, for speed in long work. With
    `may_round`, heads are patched in the model's `precision`, and otherwise exactly.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        ablation: str = "corrupt",
        direction: str = "noise",
        *,
        plain: bool = False,
        packs: bool = True,
        may_round: bool = False,
        cache: PathLike | None = None,
    ) -> None:
        check_fit(model, task)
        if direction == "denoise" and ablation != "corrupt":
            raise InputError(
                "denoise puts clean outputs into the corrupt run. Leave ablation= out."
            )
        self.model, self.task, self.ablation, self.cache = model, task, ablation, cache
        self.side, self.plain = CLEAN if direction == "noise" else CORRUPT, plain
        self.rounds = may_round and model.precision == "fast" and not plain
        self.packs = packs and not self.rounds
        self._reference: dict[object, list[tuple[int, ...]]] = defaultdict(list)  # by group
        for pair in task.reference.pairs(model) if "mean" in ablation else ():
            model.check_length(len(pair.corrupt))
            self._reference[self._group(pair)].append(pair.corrupt)
        for number, pair in enumerate(task.pairs if ablation == "position-mean" else (), 1):
            if not set(self._reference[self._group(pair)]) - {pair.corrupt}:
                raise InputError(
                    f"Prompt {number} of {task.name} is alone in its template and its length of "
                    f"{len(pair.corrupt)} tokens, so position-mean has nothing to average. Add "
                    "prompts like it, or use ablation='mean'."
                )
        self._means: dict[object, dict[str, Tensor]] = {}

    def on(self, task: Task) -> "Experiment":
        """The same, with other prompts."""
        options: Any = {"plain": self.plain, "may_round": self.rounds, "cache": self.cache}
        return Experiment(self.model, task, self.ablation, **options)

    @functools.cached_property
    def engine(self) -> Network | Plain:
        if self.plain:
            return Plain(self.model)
        return with_packed_weights(self.model.network, self.packs)

    @functools.cached_property
    def rounded(self) -> Network | None:
        return in_bfloat16(self.model.network) if self.rounds else None

    @functools.cached_property
    def key(self) -> str:
        """For the cache: all that a result depends on, beyond the model and its own pair."""
        parts = self.ablation, dict(self._reference), self.side, self.plain, self.rounds
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def first_changed(self, pairs: Sequence[Pair]) -> int:
        """The first position at which an ablation can change anything."""
        if self.ablation == "corrupt":
            return min(pair.first_difference for pair in pairs)
        return int(self.task.bos)

    def _group(self, pair: Pair) -> object:
        """Prompts with no `template` column are taken to share one if their lengths are equal."""
        return None if self.ablation == "mean" else (str(pair.row.get("template")), len(pair.clean))

    def constants(self, pair: Pair, sites: tuple[str, ...]) -> dict[str, Any]:
        """What a mean or zero ablation puts after BOS: by site, [layer, pos or 1, ...]."""
        if self.ablation == "zero":
            return dict.fromkeys(sites, 0.0)
        if (key := (self._group(pair), sites)) not in self._means:
            self._means[key] = self._mean(self._reference[self._group(pair)], sites)
        return self._means[key]

    def _mean(self, prompts: list[tuple[int, ...]], sites: tuple[str, ...]) -> dict[str, Tensor]:
        batches: list[Tensor] = []
        for length in Counter(map(len, prompts)):
            alike = torch.tensor([ids for ids in prompts if len(ids) == length])
            batches += alike.to(self.model.device).split(max(1, AVERAGED_TOKENS // length))
        start, over_positions = int(self.task.bos), self.ablation == "mean"
        sums: dict[str, Any] = dict.fromkeys(sites, 0)
        for ids in bar(batches, "Averaging outputs", leave=False):
            run = Run(self.model, self.engine, ids[None], [site for site in sites if site != INPUT])
            for site in sites:
                outputs = _stacked(run, site)[0, :, :, start:]  # [layer, prompt, pos, ...]
                total = outputs.sum(1, dtype=torch.promote_types(outputs.dtype, torch.float32))
                sums[site] += total.sum(1, keepdim=True) if over_positions else total
        count = sum(len(ids) - start for ids in prompts) if over_positions else len(prompts)
        return {site: total / count for site, total in sums.items()}

    def map(
        self,
        what: str,
        work: Callable[[Sequence[Any]], list[Arrays]],
        items: Sequence[Any],
        chunk: int,
        options: object = None,
    ) -> list[Arrays]:
        """`work` on `items`, a `chunk` at a time: with progress, and through the cache."""
        return map_items(
            f"{what}, {self.task.name}, {self.model.name}",
            self.model,
            items,
            work,
            chunk=chunk,
            method=(what, options, self.key),
            task=self.task,
            cache=self.cache,
        )

    def check_metrics(self, *metrics: float | np.ndarray) -> None:
        if not all(np.isfinite(each).all() for each in metrics):
            raise InputError(
                f"The metric of {self.task.name} is not finite on every prompt. Look for NaN or "
                f"infinity in the weights of {self.model.name}, and in any metric of your own."
            )

    def scores(self, baselines: np.ndarray) -> "Scores":
        """From each prompt's `PairRun.baseline`."""
        task, (clean, corrupt, right) = self.task, baselines.T
        self.check_metrics(clean, corrupt)
        return Scores(self.model.name, task.name, clean, corrupt, right, task.scorer.is_signed)

    def check_gradient(self, way_out: str) -> None:
        """Refuse to take a gradient on the clean run, where it would be 0."""
        if self.side == CLEAN and (metric := self.task.scorer).peaks_on_clean:
            raise InputError(
                f"The metric {metric.name} peaks on the clean run, so its gradient there is 0. "
                f"Use {way_out}."
            )


INPUT = "input"  # the embeddings, as if they were a site that has one layer


def _stacked(run: Run, site: str) -> Tensor:
    """A copy of a site's values: [side, layer, prompt, pos, ...]."""
    return run.embedded[:, None].clone() if site == INPUT else run.values[site].stack(1)


class PairRun(Run):
    """The clean and the corrupt run of some pairs, with their replacements and their metric.

    Unless `whole`, it starts at the first position that an ablation can change.
    """

    def __init__(
        self,
        experiment: Experiment,
        pairs: Sequence[Pair],
        sites: Sequence[str],
        whole: bool = False,
    ) -> None:
        model, engine = experiment.model, experiment.engine
        ids, last = stack_pairs(pairs, engine.device)
        start = 0 if whole else experiment.first_changed(pairs)
        super().__init__(model, engine, ids, sites, start=start)
        self.experiment, self.pairs, self.last = experiment, pairs, last - start
        self.states = at_last(self.states, self.last)  # [pair, side, width]
        self._clean_logits = [logits[CLEAN] for logits in self._logits(self.states, EVERY)]
        right = self.is_right(self.states[:, :1])
        if experiment.task.scorer.peaks_on_clean:  # the clean run is always like itself
            right = torch.full_like(right, torch.nan)
        # [pair, 3]: the clean metric, the corrupt metric, and whether the clean run is right.
        self.baseline = torch.cat([self.metric(self.states), right], 1)

    def outputs(self, *sites: str) -> dict[str, tuple[Tensor, Tensor]]:
        """Each site's own values, and their replacements: both [layer, pair, pos, ...]."""
        experiment, found = self.experiment, {}
        for site in sites:
            both = _stacked(self, site)
            own, other = both[experiment.side], both[1 - experiment.side]
            for index, pair in enumerate(self.pairs):
                first, end = (
                    experiment.first_changed([pair]) - self.start,
                    len(pair.clean) - self.start,
                )
                other[:, index, :first] = own[:, index, :first]  # now equal, and not only nearly
                if experiment.ablation != "corrupt":
                    other[:, index, first:end] = experiment.constants(pair, sites)[site]
            found[site] = own, other
        return found

    def last_states(
        self, resid: Tensor, *hooks: Hooks, layers: slice = EVERY, which: slice = EVERY
    ) -> Tensor:
        """`again`, at the last position of the pairs `which`: [pair, run, width]."""
        return at_last(self.again(resid, *hooks, layers=layers), self.last[which])

    def _logits(self, states: Tensor, which: slice) -> Sequence[Tensor]:
        wanted = [self.experiment.task.scorer.columns(pair) for pair in self.pairs[which]]
        if None in wanted:  # in one product, which reads the large matrix once
            return self.engine.unembed(states).unbind()
        columns = (torch.tensor(tokens, device=states.device) for tokens in wanted)
        return list(map(self.engine.unembed, states.unbind(), columns))

    def _each(self, function: Callable[..., Tensor], states: Tensor, which: slice) -> Tensor:
        given = self.pairs[which], self._logits(states, which), self._clean_logits[which]
        return torch.stack(list(map(function, *given)))

    def metric(self, states: Tensor, which: slice = EVERY) -> Tensor:
        """The metric [pair, run] of the pairs `which`, from last states [pair, run, width]."""
        return self._each(self.experiment.task.scorer.score, states, which)

    def is_right(self, states: Tensor, which: slice = EVERY) -> Tensor:
        return self._each(self.experiment.task.scorer.is_right, states, which)


def gradients(metric: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if not metric.requires_grad:
        raise InputError("This needs the metric's gradient. Make the function return a tensor.")
    return torch.autograd.grad(metric.sum(), inputs)


def _baseline_scores(model: Model, task: Task, cache: PathLike | None) -> Scores:
    experiment = Experiment(model, task, plain=not model.is_fast, packs=False, cache=cache)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        baselines = as_array(PairRun(experiment, pairs, (), whole=True).baseline)
        return [{"baseline": row} for row in baselines]

    each = 8 * task.length * (model.vocab + 6 * model.shape[1] * task.length)
    results = experiment.map("Scoring", work, task.pairs, batch_size(model.device, each))
    return experiment.scores(stacked(results, "baseline"))


def check_able(model: Model, task: Task, force: bool, cache: PathLike | None) -> None:
    """Refuse a task that the model cannot do, before any long work on it."""
    if not force:
        refuse_unless(force, _baseline_scores(model, task, cache).warnings)


@analysis
def score_task(model: Model, task: Task, *, cache: PathLike | None = None) -> Scores:
    """The metric on each clean and corrupt prompt. Warns if the accuracy is near chance."""
    scores = _baseline_scores(model, task, cache)
    warn(*scores.warnings)
    return scores
