"""Do transformers with very few attention edges have smaller circuits?

`__init__.pyi` lists the public names. Each is imported on first use, so that the command line
starts without loading torch.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
