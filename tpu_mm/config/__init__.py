"""Engine options: one record, from which the flags, the variables and the file keys derive."""
