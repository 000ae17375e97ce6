"""Recipes of several stages, each continuing from the adapter before it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from .. import ranks
from ..checks import PathLike, validated
from ..errors import check_choice
from ..models.adapters import CARD, read_card
from ..models.model import Model
from ..storage.files import DATA, check_version, read_json, write_json
from .folder import find_origin, read_run, resumed_settings
from .loop import Options
from .recipe import from_version_1, make_recipe, recipe_after
from .sparsify import check_recipe, train_stage

VERSION = 2


class _File(BaseModel):
    shared: dict[str, Any]
    stages: list[dict[str, Any]] = Field(min_length=1)
    options: Options = Options()


def read_stages(recipe: str) -> dict[str, Any]:
    """A shipped recipe, or a file like them, with its shared settings put into every stage."""
    path = Path(recipe)
    if not path.suffix:
        check_choice(
            "recipe (or file)", recipe, [p.stem for p in (DATA / "recipes").glob("*.json")]
        )
        path = DATA / "recipes" / f"{recipe}.json"
    record = read_json(path)
    check_version(record, VERSION, path)
    validated(_File, record, path)
    record["stages"] = [record["shared"] | stage for stage in record["stages"]]
    if record["version"] == 1:
        record["stages"] = [from_version_1(stage) for stage in record["stages"]]
    for stage in record["stages"]:
        make_recipe(stage)
    for name in record.setdefault("options", {}):
        check_choice("option of a recipe", name, vars(Options()))
    return record


def train_stages(
    dense: Model, record: dict[str, Any], out: PathLike, init: PathLike | None, **options: Any
) -> Path:
    """Train into `out/stage-1`, `out/stage-2` and so on. Returns the last stage's folder."""
    earlier: dict[str, Any] = {}
    for number, settings in enumerate(record["stages"], 1):  # refuse any before the first trains
        folder = Path(out) / f"stage-{number}"
        run = read_run(folder)
        if number == 1 and (start := find_origin(folder, run, init)[1]):
            earlier = read_card(start)
        recipe = recipe_after(earlier, resumed_settings(run, settings), dense.window)
        check_recipe(dense, recipe)
        earlier = asdict(recipe)
    for number, settings in enumerate(record["stages"], 1):
        folder = Path(out) / f"stage-{number}"
        init = train_stage(dense, folder, init=init, **record["options"] | options, **settings)
    if "runs_tried" in record and ranks.is_first():
        write_json(folder / CARD, read_card(folder) | {"runs_tried": record["runs_tried"]})
    return folder
