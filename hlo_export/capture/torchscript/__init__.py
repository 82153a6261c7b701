"""TorchScript, turned back into Python functions and modules, which the tracer treats like any other."""
