"""A drop-in torchrun that names the cause of a failure, mends it and resumes."""

# Every worker imports this package on its way to the probe, so it imports nothing.
__version__ = "0.3.0"
