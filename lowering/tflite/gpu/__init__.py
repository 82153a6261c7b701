"""Rewriting a legalised graph in the ops that LiteRT's GPU accelerator takes and gets right.

It reads tensors of fewer than four axes in different ways from op to op, so here every tensor has four.
"""
