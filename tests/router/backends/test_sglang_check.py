"""The conformance run must be able to fail."""

from lib.sglang_check.comparing import ABSENT, differences
from lib.sglang_check.deliberate import read_deliberate


def test_each_differing_field_is_named():
    engine = {"id": "a", "ids": [1, 2], "rows": [{"p": -1.0}, {"p": -2.0}], "gone": None, "n": 1}
    router = {"id": "b", "ids": [1], "rows": [{"p": -1.0001}, {"p": -2.1}], "n": True}
    assert list(differences(engine, router)) == [
        ("ids", [1, 2], [1]),
        ("rows[].p", -2.0, -2.1),
        ("gone", None, ABSENT),
        ("n", 1, True),
    ]


def test_the_table_in_the_docs_allows_only_what_it_lists():
    def is_allowed(*difference):
        return any(row.covers(*difference) for row in read_deliberate())

    assert is_allowed("grpc", "generate/text streamed", "reply[].meta_info.num_retractions")
    assert not is_allowed("http", "generate/text", "reply.meta_info.num_retractions")
    assert not is_allowed("grpc", "generate/text", "reply.output_ids[]")
