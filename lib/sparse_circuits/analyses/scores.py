"""A model's scores on a task, and the reasons that they give not to trust an analysis of it."""

from dataclasses import dataclass

import numpy as np

from .curves import interval_of, resampling

NEAR_CHANCE = 0.6  # an accuracy up to this means that the model cannot do the task
FEW = 4  # prompts, on which a spread says nothing
NO_EFFECT = 1e-5  # effects below this are rounding


@dataclass(frozen=True, repr=False, eq=False)
class Scores:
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
        """A sentence, if a few corrupt prompts keep their answers. More are judged by spread."""
        clean, corrupt = self.clean.mean(), self.corrupt.mean()
        is_few = len(self.clean) < FEW and ablation == "corrupt"
        if is_few and self.accuracy > 0 and corrupt > clean / 2 > 0:
            return (
                f"There is nothing to explain in {self.model}: the corrupt prompt keeps the "
                f"answer. It scores {corrupt:.3f}, and the clean prompt {clean:.3f}. Change "
                "a word that the answer depends on."
            )
        return ""

    @property
    def warnings(self) -> list[str]:
        """A sentence, if the model cannot do the task."""
        if not self.accuracy <= NEAR_CHANCE:
            return []
        return [
            f"{self.model} cannot do {self.task}: its accuracy is {self.accuracy:.2f}, near or "
            "below chance. Check the answers, or use a stronger model."
        ]

    def warnings_under(self, ablation: str, gains: np.ndarray) -> list[str]:
        """Reasons not to trust a share of `gains` [prompt], the effect that is to be explained."""
        reasons = [*self.warnings, *filter(None, [self.nothing_to_explain(ablation)])]
        low, high = interval_of(resampling(len(gains)) @ gains / len(gains))
        if low > NO_EFFECT or (high < -NO_EFFECT and not self.is_signed):
            return reasons
        return [
            *reasons,
            f"These parts of {self.model} carry none of {self.task}: their joint effect "
            f"({low:.3g} to {high:.3g}) is not clearly above 0, so a share of it is noise. Use "
            "more prompts, or corrupt prompts that change the answer.",
        ]
