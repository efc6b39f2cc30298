"""Pads each step to a bucket and calls the compiled graphs."""
