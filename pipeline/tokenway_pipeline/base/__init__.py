"""What every other package may use: errors, limits, settings, records, ids and time."""
