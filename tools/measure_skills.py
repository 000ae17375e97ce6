"""Measure an adapter's skills beside its dense model's, for the table that ships with it."""

import argparse

import sparse_circuits as sc
from sparse_circuits.methods.quality import GROUPS, SKILLS
from sparse_circuits.tables import write_table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dense", help="the base model")
parser.add_argument("adapter", help="a name or a folder")
parser.add_argument("--choosing", action="store_true", help="only the skills to choose runs by")
parser.add_argument("--out", required=True, help="the CSV file to write")
parser.add_argument("--cache", default="runs/cache")
args = parser.parse_args()

dense = sc.load_model(args.dense)
names = GROUPS["for_choosing"] if args.choosing else SKILLS
write_table(
    args.out, sc.skills(sc.load_model(args.adapter, base=dense), dense, names, cache=args.cache)
)
