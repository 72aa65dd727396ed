"""Serves one port from several processes. See docs/scaling.md."""
