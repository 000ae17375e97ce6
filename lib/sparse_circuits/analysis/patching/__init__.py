"""Replacing heads' outputs: single effects, and the explained-effect curve."""
