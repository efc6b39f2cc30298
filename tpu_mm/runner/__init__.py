"""Pads each plan to a bucket and calls the executables."""
