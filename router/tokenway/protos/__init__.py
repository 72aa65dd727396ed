"""Code generated from proto/ by scripts/generate_protos."""
