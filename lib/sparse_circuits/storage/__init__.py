"""Reading and writing: JSON, tensors, tables and running text."""
