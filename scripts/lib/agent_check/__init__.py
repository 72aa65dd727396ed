"""Real agents, in front of a router whose simulators play a model from a script."""
