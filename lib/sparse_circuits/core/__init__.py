"""The mathematics of the library: tensors in, tensors out.

The core imports only torch, NumPy, the standard library and itself. It reads no file, knows no
tokenizer and checks no argument; the layers above it do that. `docs/architecture.md` gives an
order in which to read it.
"""
