"""Plain data that crosses the border between two parts."""
