"""What the processes of a router, and its replicas, have in common. See docs/scaling.md."""
