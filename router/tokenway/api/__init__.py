"""The doors by which requests come in, and what the two share."""
