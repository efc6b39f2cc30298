"""Decides what each step runs. Counts and pages only: no tensor comes here."""
