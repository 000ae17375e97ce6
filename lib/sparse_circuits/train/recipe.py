"""A recipe: every setting that decides what one stage of training produces."""

from dataclasses import fields
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass

from ..core.gates import GATES, TrainedGate
from ..models.adapter import GateName, Rank
from ..support.checks import Count, Length, Number, Whole, refusing
from ..support.errors import InputError, check_choice

Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Steps = Annotated[Count, Field(le=10_000_000)]
Rows = Annotated[Count, Field(le=65_536)]


@dataclass(frozen=True)
class Recipe:
    """The settings of one stage. `make_recipe` makes one, with the defaults of its gate."""

    # What is trained.
    gate: GateName = next(iter(GATES))  # The first in the registry is the default.
    gate_bias: Positive = 3.0  # the b of the gate's formula, or its first value if it is learned
    rank: Rank | None = 32  # of the LoRA; None fine-tunes the blocks' linear maps in full

    # The target, which is a density or a loss gap, and the schedule.
    density: Annotated[Number, Field(gt=0, lt=1)] | None = None  # the share of open edges
    loss_gap: Annotated[Number, Field(ge=0)] | None = None  # in nats above the dense model
    steps: Steps = 2000
    ramp: Share = 0.6  # of the steps, over which the density falls geometrically to its target
    decay: Share = 0.4  # of the steps, at the end, over which the learning rates fall to 0

    # The text.
    context: Length = 256  # tokens in a long row
    short_context: Length = 64  # tokens in every other row, and over which `density` is counted
    long_share: Share = 0.2  # of each batch's rows
    min_long_rows: Whole = 0  # in each batch, whatever `long_share` is
    late_budget: Positive = 1.5  # a later token's open attention edges, over an early one's
    batch: Rows = 10  # rows in a step, over all processes
    pool: Steps = 256  # steps whose text is gathered at a time
    passes: Count = 2  # over each pool
    temperature: Positive = 0.9  # of text sampled from the dense model
    openings: Share = 0.0  # of sampled rows, which start from data/openings.json
    own_rows: bool = False  # Each passage of the user's text has rows of its own.
    truncate: bool = False  # With `own_rows`, drop what does not fit a passage's first row.
    emphasis: Share = 0.0  # A token's loss is weighted by its own size, to this power.
    rehearse: tuple[str, ...] = ()  # skills, from data/rehearsal
    rehearsal_share: Share = 0.2  # of each batch
    rehearsal_weight: Positive = 8.0  # of a rehearsed sentence's last token

    # The learning rates, and the seed.
    rate: Positive = 1e-3  # of the updates to the weights
    scalar_rate: Positive = 2e-2  # of a gate's scalars, such as its bias and its gain
    vector_rate: Positive = 3e-3  # of a gate's vectors
    seed: Whole = 0

    @property
    def gate_class(self) -> type[TrainedGate]:
        return GATES[self.gate]

    @property
    def rehearsal_rows(self) -> int:
        """How many rows of a batch hold rehearsed sentences."""
        return max(1, round(self.batch * self.rehearsal_share)) if self.rehearse else 0

    @property
    def text_rows(self) -> int:
        """How many rows of a batch hold running text, whether long or short."""
        return self.batch - self.rehearsal_rows

    @property
    def short(self) -> int:
        """How many tokens a short row has. That many at the start of any row are early."""
        return min(self.short_context, self.context)

    @property
    def long_rows(self) -> int:
        """How many rows of a batch are long. Any share above 0 gives at least one."""
        if self.context == self.short:
            return 0
        wanted = max(1, round(self.batch * self.long_share)) if self.long_share else 0
        return min(self.text_rows, max(wanted, self.min_long_rows))

    @property
    def lengths(self) -> list[int]:
        """The length of each row of a batch: first long text, then short text, then rehearsal."""
        return [self.context] * self.long_rows + [self.short] * (self.batch - self.long_rows)

    @property
    def tokens(self) -> int:
        """How many positions the whole stage computes, padding included."""
        return self.steps * sum(self.lengths)


def migrated(settings: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the settings that mean today what these meant in a run or recipe of `version`."""
    implied: dict[str, Any] = {}
    if version < 2:
        # All rows had one length, which was 64 unless it was given.
        implied["context"] = implied["short_context"] = settings.get("context", 64)
    if version < 3:
        # A passage was cut at the end of its row, and every batch had a long row.
        if settings.get("own_rows"):
            implied["truncate"] = True
        if settings.get("long_share") == 0:
            implied["min_long_rows"] = 1
    return implied | settings


def make_recipe(settings: dict[str, Any], window: int = Recipe.context) -> Recipe:
    """Check `settings`, and fill in the defaults of their gate and of a model with that window."""
    for name in settings:
        check_choice("training setting", name, [field.name for field in fields(Recipe)])
    gate = settings.get("gate", Recipe.gate)
    check_choice("gate", gate, GATES)
    targets = [name for name in ("density", "loss_gap") if settings.get(name) is not None]
    if len(targets) == 2:
        raise InputError("Training aims for a density or for a loss_gap. Give only one of them.")

    # Some defaults depend on the gate, the target and the rank.
    defaults: dict[str, Any] = GATES[gate].defaults | {"context": min(Recipe.context, window)}
    if targets:
        defaults |= {"density": None, "loss_gap": None}
    if not GATES[gate].distils or targets == ["loss_gap"]:
        # Next-token loss means little on text that was seen before, or sampled too cold.
        defaults |= {"passes": 1, "temperature": 1.0}
    if "rank" in settings and settings["rank"] is None:
        defaults["rate"] = 1e-4  # A full matrix moves much further in a step than a LoRA.

    given = dict(settings)
    if isinstance(given.get("rehearse"), str):
        given["rehearse"] = [given["rehearse"]]
    with refusing("Training"):
        recipe = Recipe(**(defaults | given))
    if recipe.density is None and recipe.loss_gap is None:
        raise InputError("The density or loss_gap is null. Give one a number, or leave both out.")
    if recipe.truncate and not recipe.own_rows:
        raise InputError("truncate goes with own_rows=True. Give both, or leave truncate out.")
    if recipe.text_rows < 1:
        raise InputError("Rehearsal would fill the batch. Raise batch, or lower rehearsal_share.")
    return recipe


def recipe_after(earlier: dict[str, Any], settings: dict[str, Any], window: int) -> Recipe:
    """Return the recipe of a stage that follows the card or recipe `earlier`, which may be {}."""
    inherited = {}
    if earlier:
        inherited = {name: earlier[name] for name in ("gate", "gate_bias", "rank")}
    recipe = make_recipe(inherited | settings, window)
    for name, before in inherited.items():
        now = getattr(recipe, name)
        is_higher_rank = name == "rank" and None not in (now, before) and now > before
        if now != before and not is_higher_rank:
            raise InputError(
                f"The stage before has {name}={before!r}. A later stage can raise the rank, but "
                "cannot lower it or change the gate."
            )
    return recipe
