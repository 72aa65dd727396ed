"""SGLang's `Engine` as the engine of a worker."""
