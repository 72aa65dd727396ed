"""Compares what a real SGLang answers with what comes back through the router."""
