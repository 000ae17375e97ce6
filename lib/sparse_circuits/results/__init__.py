"""What analyses return: NumPy arrays and tables, with no model inside and no drawing."""
