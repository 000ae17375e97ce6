"""Measure the frozen stages of a recipe's run, for the table that ships with an adapter."""

import argparse

import pandas as pd

import sparse_circuits as sc
from sparse_circuits.tables import write_table

PROMPTS = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dense", help="the base model")
parser.add_argument("stages", nargs="+", help="each stage's folder")
parser.add_argument("--held-out", required=True, help="a text or JSONL file of real text")
parser.add_argument("--ratio", action="store_true", help="also measure the IOI ratio")
parser.add_argument("--out", required=True, help="the CSV file to write")
parser.add_argument("--cache", default="runs/cache")
args = parser.parse_args()

dense, rows = sc.load_model(args.dense, precision="exact"), []
dense_loss = sc.measure(dense, args.held_out, cache=args.cache).loss
for folder in args.stages:
    sparse = sc.load_model(folder, base=dense)
    quality, held_out = sparse.card["quality"], sc.measure(sparse, args.held_out, cache=args.cache)
    row = {
        "method": f"{sparse.card['gate']} gate",
        "tokens": sparse.card["tokens_seen"],
        "density": quality["density"],
        "gap": quality["loss"] - quality["dense_loss"],
        "held_out_density": held_out.density,
        "held_out_gap": held_out.loss - dense_loss,
    }
    if args.ratio:
        task = sc.load_task("ioi", dense, PROMPTS)
        result = sc.compare(dense, sparse, task, cache=args.cache)
        row["ratio"], (row["ratio_low"], row["ratio_high"]) = result.ratio, result.interval
    for name in (*sparse.card["rehearsed"], "agreement", "induction"):
        task = sc.load_task(name, dense, PROMPTS)
        for column, model in ((name, sparse), (f"dense {name}", dense)):
            row[column] = sc.score_task(model, task, cache=args.cache).accuracy
    rows.append(row)
write_table(args.out, pd.DataFrame(rows))
