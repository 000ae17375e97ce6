"""Stands in for `core/gates.py` beside `modeling_sparse.py`.

transformers wants the code of an exported model in one flat folder, so `modeling_sparse.py`
imports the gates from a sibling file. In the library, this file is that sibling. In an exported
folder, the sibling is `core/gates.py` itself.
"""

# The import is absolute, because transformers takes a relative one for another sibling file.
from sparse_circuits.core.gates import GATES, HIDDEN, Gate

__all__ = ["GATES", "HIDDEN", "Gate"]
