"""Seeded random models, checked against eager PyTorch over a run of calls."""
