"""What `--engine` chooses from. Each implements `core.engine.Engine`."""
