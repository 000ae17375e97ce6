"""Prompt pairs and their metrics."""
