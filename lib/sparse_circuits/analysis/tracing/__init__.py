"""Single attention edges: running a model with only some live, and finding the few that matter."""
