"""Finds a checkpoint, and reads its files."""
