"""Pieces of a model whose paths are joined where they end: submodules, statements and the rounds of loops."""
