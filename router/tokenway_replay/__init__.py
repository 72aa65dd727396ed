"""`tokenway replay`: sends a recorded trace through a policy, or through a running router."""
