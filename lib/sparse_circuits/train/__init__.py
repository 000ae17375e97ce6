"""Post-training a model to use few attention edges."""
