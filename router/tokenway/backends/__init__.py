"""One adapter for each engine protocol, and the transports under them."""
