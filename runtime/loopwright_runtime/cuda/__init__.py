"""NVIDIA GPUs. Importing this package touches no driver."""
