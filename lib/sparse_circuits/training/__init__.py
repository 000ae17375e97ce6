"""Post-training a dense model until it uses few attention edges."""
