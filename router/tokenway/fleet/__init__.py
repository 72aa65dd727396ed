"""Which workers exist, what they serve, and whether they are well."""
