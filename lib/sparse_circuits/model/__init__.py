"""Models: one forward pass for every family, its gates and adapters, and loading."""
