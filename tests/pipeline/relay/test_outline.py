import re

from hypothesis import given
from hypothesis import strategies as st

from tokenway_pipeline.relay.cutting import outline

COUNT = re.compile(rb'"count"\s*:\s*(\d+)')


@given(st.lists(st.tuples(st.integers(0, 9000), st.integers(0, 10**9)), max_size=8))
def test_an_outline_keeps_every_key_with_its_value(parts):
    piece = b"".join(b'"rows": "%b", "count": %d, ' % (b"A" * size, n) for size, n in parts)
    assert [int(n) for n in COUNT.findall(outline(piece))] == [n for _, n in parts]


def test_an_outline_drops_most_of_a_tensor():
    assert len(outline(b'{"rows": "%b", "count": 1}' % (b"A" * 10**6))) < 1000
