"""A model's scores on a task, and the reasons that they give not to trust an analysis of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.counts import interval_of, resampling
from ..core.metrics import Pair
from ..core.sweep import NO_EFFECT
from ..models.model import Model
from ..support.checks import PathLike
from ..support.errors import InputError, refuse_unless
from ..tasks.task import Task
from .cache import Arrays
from .recorders import PlainHeadRecorder, Recorder, by_pair

NEAR_CHANCE = 0.6  # an accuracy up to this means that the model cannot do the task
FEW = 4  # on fewer prompts than this, their spread says nothing
LEAST_SHARE = 0.2  # of the clean metric: a smaller difference from the corrupt one is no effect


@dataclass(frozen=True, repr=False, eq=False)
class Scores:
    """The metric of each pair of a task, on its `clean` and on its `corrupt` prompt."""

    model: str
    task: str
    clean: np.ndarray  # [prompt]
    corrupt: np.ndarray  # [prompt]
    right: np.ndarray  # [prompt]: 1 where the clean prompt is answered rightly, else 0, or NaN
    is_signed: bool = True  # the metric's zero and sign have a meaning

    def __repr__(self) -> str:
        return (
            f"{self.model} on {self.task}: {len(self.clean)} pairs, accuracy {self.accuracy:.3f}, "
            f"clean metric {self.clean.mean():.4f}, corrupt metric {self.corrupt.mean():.4f}"
        )

    @property
    def accuracy(self) -> float:
        """The share of clean prompts that the metric calls right. NaN if it judges none."""
        return float(self.right.mean())

    def nothing_to_explain(self, ablation: str) -> str:
        """Return a sentence if there are few pairs, and their two prompts score nearly alike."""
        clean, corrupt = self.clean.mean(), self.corrupt.mean()
        is_few = len(self.clean) < FEW and ablation == "corrupt"
        if is_few and self.accuracy > 0 and clean > 0 and clean - corrupt < LEAST_SHARE * clean:
            return (
                f"There is nothing to explain in {self.model}: the corrupt prompt keeps the "
                f"answer. It scores {corrupt:.3f}, and the clean prompt {clean:.3f}. Change "
                "a word that the answer depends on."
            )
        return ""

    @property
    def warnings(self) -> list[str]:
        """One sentence if the model cannot do the task, and otherwise none."""
        if not self.accuracy <= NEAR_CHANCE:  # an accuracy of NaN also passes
            return []
        return [
            f"{self.model} cannot do {self.task}: its accuracy is {self.accuracy:.2f}, near or "
            "below chance. Check the answers, or use a stronger model."
        ]

    def warnings_under(self, ablation: str, gains: np.ndarray) -> list[str]:
        """Return the reasons not to trust a share of `gains` [prompt], the effect to explain."""
        reasons = self.warnings
        if reason := self.nothing_to_explain(ablation):
            reasons.append(reason)
        low, high = interval_of(resampling(len(gains)) @ gains / len(gains))
        is_clear = low > NO_EFFECT or (high < -NO_EFFECT and not self.is_signed)
        if not is_clear:
            reasons.append(
                f"These parts of {self.model} carry none of {self.task}: their joint effect "
                f"({low:.3g} to {high:.3g}) is not clearly above 0, so a share of it is noise. Use "
                "more prompts, or corrupt prompts that change the answer."
            )
        return reasons


def check_metrics(model: Model, task: Task, *metrics: float | np.ndarray) -> None:
    """Refuse metrics that are NaN or infinite."""
    if not all(np.isfinite(each).all() for each in metrics):
        raise InputError(
            f"The metric of {task.name} is not finite on every prompt. Look for NaN or "
            f"infinity in the weights of {model.name}, and in any metric of your own."
        )


def scores_in(results: Sequence[Arrays], model: Model, task: Task) -> Scores:
    """Collect the baselines that a recorder put into its `results`."""
    clean, corrupt, right = (
        np.hstack([found[name] for found in results]) for name in ("clean", "corrupt", "right")
    )
    check_metrics(model, task, clean, corrupt)
    return Scores(model.name, task.name, clean, corrupt, right, task.scorer.is_signed)


def baseline_scores(model: Model, task: Task, cache: PathLike | None) -> Scores:
    """Return the scores of the unchanged model."""
    kind = Recorder if model.is_fast else PlainHeadRecorder
    recorder: Recorder = kind(model, task, cache=cache)

    def work(pairs: Sequence[Pair]) -> list[Arrays]:
        return by_pair(recorder.judge(pairs), {})

    chunk = recorder.host.batch_size(2 * model.bytes_for(task.length))
    return scores_in(recorder.map("Scoring", work, task.pairs, chunk), model, task)


def check_able(model: Model, task: Task, force: bool, cache: PathLike | None) -> None:
    """Refuse a task that the model cannot do, before any long work on it."""
    if not force:
        refuse_unless(force, baseline_scores(model, task, cache).warnings)
