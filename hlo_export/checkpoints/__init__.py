"""Loading a published model by its name."""
