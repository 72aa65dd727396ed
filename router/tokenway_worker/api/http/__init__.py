"""A worker as SGLang's HTTP server. It shares no reply code with the router, to check it."""
