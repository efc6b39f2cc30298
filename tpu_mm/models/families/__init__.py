"""One short file for each kind of checkpoint, composed of shared parts."""
