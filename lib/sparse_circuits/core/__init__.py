"""The mathematics: tensors in, tensors out. It imports only torch, NumPy and itself."""
