"""The Tokenway router: the process around the pipeline."""
