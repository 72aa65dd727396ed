"""Writes results as Markdown. Each figure is the median over the rounds."""
