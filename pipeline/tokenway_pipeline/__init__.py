"""What happens to a request. This package opens no socket and never imports the router."""
