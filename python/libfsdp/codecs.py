"""Formats that pack the rows of a matrix into fewer bytes, for `MixedPrecisionPolicy`."""

from typing import Protocol, runtime_checkable

import torch

from ._engine import _C

__all__ = ["Codec", "fp8", "int8", "nf4"]


@runtime_checkable
class Codec(Protocol):
    """Any object with these methods is a format.

    A *row* is all elements of one index of dim 0. Each row must be encoded on its own, so that the
    result doesn't depend on how the ranks share the rows. The methods must not use the model.
    """

    def name(self) -> str:
        """Returns a name that differs between any two formats. Checkpoints record it."""

    def row_bytes(self, width: int, /) -> int:
        """Returns the number of bytes for a row of `width` elements."""

    def encode(self, rows: torch.Tensor, /) -> torch.Tensor:
        """Takes floats of shape `[n, width]`, and returns bytes: `[n, row_bytes(width)]`."""

    def decode(self, encoded: torch.Tensor, rows: torch.Tensor, /) -> None:
        """Does the reverse, and writes the result to `rows`."""


def int8(block: int = 64) -> Codec:
    """Stores each element in 8 bits, as a fraction of the largest among `block` neighbours.

    That magnitude takes 2 more bytes. An infinity or a NaN makes its whole block one.
    """
    return _C.int8_codec(block)


def fp8(block: int = 64) -> Codec:
    """Does the same for each `block` with `float8_e4m3fn`, which suits one with outliers."""
    return _C.fp8_codec(block)


def nf4(block: int = 64) -> Codec:
    """Does the same for each `block` with QLoRA's 4-bit NormalFloat, which suits weights."""
    return _C.nf4_codec(block)
