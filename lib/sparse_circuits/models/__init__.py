"""Loading, changing and exporting models."""
