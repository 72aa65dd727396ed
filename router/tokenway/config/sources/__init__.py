"""Reads settings from flags, the environment and a file. A command's flags define all three."""
