"""The incremental scanners that formats are described over.

A scanner is a generator that reads from a `Cursor` and yields when it needs more text. None reads
any text more than a few times, so the cost is linear, and none can tell how the text was cut into
chunks.
"""
