"""Record an adapter's loss by position on its card, if it was trained without that table."""

import argparse

import sparse_circuits as sc
from sparse_circuits.files import write_json
from sparse_circuits.model.sources import adapter_folder, base_of
from sparse_circuits.train.sparsify import by_position

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("adapters", nargs="+", help="names or folders")
for folder in map(adapter_folder, parser.parse_args().adapters):
    dense = sc.load_model(base_of(folder)[0])
    sparse = sc.load_model(folder, base=dense)
    quality = sparse.card["quality"] | {"by_position": by_position(dense, sparse, None)}
    write_json(folder / "card.json", sparse.card | {"quality": quality})
