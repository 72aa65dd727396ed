"""What the router believes about each worker: what its cache holds, and what it has to prefill."""
