"""Measure what ships with an adapter: its price on two texts, and its skills.

The card gains what it lacks: the hash of its base model's weights, and the KL divergence and the
agreement on the evaluation text. `held_out.csv` and `skills.csv` are written beside it.
"""

import argparse
from pathlib import Path

import pandas as pd

import sparse_circuits as sc
from sparse_circuits.models.adapter import CARD, read_card
from sparse_circuits.models.identity import weights_hash
from sparse_circuits.models.model import Model
from sparse_circuits.models.sources import adapter_folder, base_of
from sparse_circuits.support.files import write_json
from sparse_circuits.support.tables import write_table


def complete_card(folder: Path, dense: Model, sparse: Model, cache: str) -> None:
    """Add what the card lacks, and leave every number that it has."""
    card = read_card(folder)
    card["base"].setdefault("weights_hash", weights_hash(dense.stored))
    quality = card["quality"]
    if "kl" not in quality and quality.get("text") != "the user's":
        found = sc.measure(sparse, dense=dense, cache=cache)
        print(f"The loss is {found.loss:.4f}, and the card says {quality['loss']:.4f}.")
        for record in (quality, card["stages"][-1].get("quality", {})):
            record |= {"kl": found.kl, "agreement": found.agreement}
    write_json(folder / CARD, card)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", help="a name or a folder, into which the results go")
    parser.add_argument("held_out", help="a text or JSONL file of real text")
    parser.add_argument("--no-skills", action="store_true", help="leave skills.csv as it is")
    parser.add_argument("--cache", default="runs/cache")
    args = parser.parse_args(arguments)

    folder = adapter_folder(args.adapter) or parser.error(f"{args.adapter} is not an adapter.")
    source, revision = base_of(folder)
    dense = sc.load_model(source, revision=revision)
    sparse = sc.load_model(folder, base=dense)
    complete_card(folder, dense, sparse, args.cache)

    found = sc.measure(sparse, args.held_out, dense=dense, cache=args.cache).summary()
    price = {
        "density": found["density"],
        "gap": found["loss"] - found["dense_loss"],
        "kl": found["kl"],
        "agreement": found["agreement"],
    }
    write_table(folder / "held_out.csv", pd.DataFrame([price]))
    if not args.no_skills:
        write_table(folder / "skills.csv", sc.skills(sparse, dense, cache=args.cache))


if __name__ == "__main__":
    main()
