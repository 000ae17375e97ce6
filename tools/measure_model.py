"""Measure what ships beside an adapter's card: its skills, and its price on held-out text."""

import argparse

import pandas as pd

import sparse_circuits as sc
from sparse_circuits.models.sources import adapter_folder, base_of
from sparse_circuits.support.tables import write_table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("adapter", help="a name or a folder, into which the two tables go")
parser.add_argument("held_out", help="a text or JSONL file of real text")
parser.add_argument("--cache", default="runs/cache")
args = parser.parse_args()

folder = adapter_folder(args.adapter) or parser.error(f"{args.adapter} is not an adapter.")
dense = sc.load_model(base_of(folder)[0])
sparse = sc.load_model(folder, base=dense)
before, after = (sc.measure(model, args.held_out, cache=args.cache) for model in (dense, sparse))
price = {"density": after.density, "gap": after.loss - before.loss}
write_table(folder / "held_out.csv", pd.DataFrame([price]))
write_table(folder / "skills.csv", sc.skills(sparse, dense, cache=args.cache))
