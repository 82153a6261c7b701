"""Backward ops, and the gradient of a lowering."""
