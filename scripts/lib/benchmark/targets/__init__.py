"""Where the benchmark sends its work: to a router, or straight to the simulators."""
