"""Making a static graph for one bucket out of a dynamic graph that is quantised already.

So the padding has no part in calibration, and all buckets have the same grids. The ops that mask it are ones
that an NPU runs.
"""
