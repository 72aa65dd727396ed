"""Learns a model's formats from the turns that its chat template writes.

A template shows earlier turns as the model wrote them. So a few turns with known words in them are
rendered, and whatever stands around those words is markup. A format counts only if those turns
then parse back.
"""
