"""Recipe files, which list several stages of training and the settings that they share."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from ..support.checks import validated
from ..support.errors import check_choice
from ..support.files import DATA, check_version, read_json
from .loop import Options
from .recipe import make_recipe, migrated

VERSION = 3


class _File(BaseModel):
    shared: dict[str, Any]
    stages: list[dict[str, Any]] = Field(min_length=1)
    options: Options = Options()


def read_stages(recipe: str) -> dict[str, Any]:
    """Read a shipped recipe or a recipe file, and put its shared settings into every stage."""
    path = Path(recipe)
    shipped = [file.stem for file in (DATA / "recipes").glob("*.json")]
    if recipe in shipped or not path.suffix:  # a shipped name may hold a dot
        check_choice("recipe (or file)", recipe, shipped)
        path = DATA / "recipes" / f"{recipe}.json"
    record = read_json(path)
    check_version(record, VERSION, path)
    validated(_File, record, path)
    record["stages"] = [record["shared"] | stage for stage in record["stages"]]
    record["stages"] = [migrated(stage, record["version"]) for stage in record["stages"]]
    for stage in record["stages"]:
        make_recipe(stage)  # This refuses a bad setting.
    for name in record.setdefault("options", {}):
        check_choice("option of a recipe", name, vars(Options()))
    return record
