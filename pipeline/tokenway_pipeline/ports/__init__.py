"""What the pipeline needs from the process around it, which implements these protocols."""
