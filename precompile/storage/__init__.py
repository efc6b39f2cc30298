"""Folders of files, on this machine or on Google Cloud Storage. Nothing here imports a tensor library."""
