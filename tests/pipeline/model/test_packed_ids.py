import json
from array import array

from tokenway_pipeline.model.packed_ids import as_json


def test_ids_are_written_as_json_writes_them():
    for ids in [], [7], [0] * 300, range(2**19), range(2**19 - 300, 2**19 + 1), [2**31 - 1] * 300:
        expected = json.dumps(list(ids), separators=(",", ":")).encode()
        assert as_json(array("I", ids)) == as_json(list(ids)) == expected
