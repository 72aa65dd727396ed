"""The requests and replies of the HTTP routes, as pydantic models."""
