"""The analyses. A method's file holds its definition, its code and its result."""
