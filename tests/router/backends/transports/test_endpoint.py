import pytest

from tokenway.backends.address import Endpoint
from tokenway.config.tls import ClientPem


def test_metadata_stays_out_of_the_repr():
    assert "hunter2" not in repr(Endpoint("worker", 1, metadata=(("authorization", "hunter2"),)))


@pytest.mark.parametrize(
    "entry",
    [
        ("authorization", "hunter2\n"),
        ("authorization", "hunter2 "),
        ("authorization", "hunter2é"),
        ("Authorization", "hunter2"),
        (":path", "hunter2"),
        ("key-bin", "hunter2"),
    ],
)
def test_bad_metadata_is_refused_without_being_quoted(entry):
    with pytest.raises(ValueError, match="must be") as refusal:
        Endpoint("worker", 1, metadata=(entry,))
    assert "hunter2" not in str(refusal.value)


def test_only_an_ipv6_authority_has_brackets():
    assert Endpoint("::1", 80).authority == "[::1]:80"
    assert Endpoint("worker", 80).authority == "worker:80"


def test_a_key_needs_its_certificate():
    with pytest.raises(ValueError, match="needs its certificate"):
        ClientPem.read([], key_path="key.pem")
