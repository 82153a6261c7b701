"""float64 inside a float32 model, for LiteRT, which has no arithmetic for it.

`forms.py` finds other ways to hold a float64 value, and `removal.py` picks one wherever such a value is used.
"""
