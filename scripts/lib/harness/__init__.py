"""What the scripts share: real processes on loopback, and what they use of the machine."""
