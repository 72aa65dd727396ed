"""SGLang over HTTP, where the engine tokenizes and writes the reply."""
