"""Encoders that turn media into features."""
