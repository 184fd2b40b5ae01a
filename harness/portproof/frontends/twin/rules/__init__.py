"""One file for each family of operations. Importing them fills the registry."""

from portproof.frontends.twin.rules import (
    backward,
    cells,
    convolution,
    elementwise,
    images,
    indexing,
    lists,
    moves,
    norms,
    products,
    reductions,
    sources,
    spectra,
)

__all__ = [
    "backward",
    "cells",
    "convolution",
    "elementwise",
    "images",
    "indexing",
    "lists",
    "moves",
    "norms",
    "products",
    "reductions",
    "sources",
    "spectra",
]
