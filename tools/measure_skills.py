"""Measure adapters' skills beside their dense model's, for the tables that ship with an adapter."""

import argparse
from pathlib import Path

import pandas as pd

import sparse_circuits as sc
from sparse_circuits.analysis.skills import GROUPS, SKILLS
from sparse_circuits.storage.tables import write_table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dense", help="the base model")
parser.add_argument("adapters", nargs="+", help="names or folders")
parser.add_argument("--choosing", action="store_true", help="only the skills to choose runs by")
parser.add_argument("--out", required=True, help="the CSV file to write")
parser.add_argument("--cache", default="runs/cache")
args = parser.parse_args()

dense, tables = sc.load_model(args.dense), []
for adapter in args.adapters:
    sparse = sc.load_model(adapter, base=dense)
    names = GROUPS["for_choosing"] if args.choosing else SKILLS
    quality = sparse.card["quality"]
    table = sc.skills(sparse, dense, names, cache=args.cache)
    price = {"density": quality["density"], "gap": quality["loss"] - quality["dense_loss"]}
    tables.append(table.assign(model=Path(adapter).name, **price))
write_table(args.out, pd.concat(tables))
