"""Devices, processes, and the check of the kernels on them."""
