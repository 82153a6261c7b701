"""Python's float64 arithmetic on int64 scalars, which gives the same bits on consumers without float64."""

# The composite for a whole formula. Its first operands are its results as float32 arithmetic gives them.
PYTHON_FLOAT = "hlo_export.python_float"
