"""The module path under which released versions pickled `Quantized`. Unpickling those files imports it from here."""

from ._quantization.quantized import Quantized

__all__ = ["Quantized"]
