"""TLS and mutual TLS on both transports, with real certificates."""

import grpc
import pytest
import trustme
from grpc import StatusCode

from tests.router.backends.transports.recorder import start
from tokenway.config.tls import ClientPem, ClientTls

AUTHORITY = trustme.CA()
STRANGER = trustme.CA()


def client_tls(ca_paths=(), *pair):
    return ClientTls(ClientPem.read(ca_paths, *pair))


@pytest.fixture
def save(tmp_path):
    def save(blob):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pem"
        blob.write_to_path(path)
        return str(path)

    return save


@pytest.fixture
def echo_over_tls(serve, connect):
    async def echo_over_tls(tls, server_name="127.0.0.1", host="127.0.0.1", mutual=False):
        leaf = AUTHORITY.issue_cert(server_name)
        credentials = grpc.ssl_server_credentials(
            [(leaf.private_key_pem.bytes(), leaf.cert_chain_pems[0].bytes())],
            root_certificates=AUTHORITY.cert_pem.bytes() if mutual else None,
            require_client_auth=mutual,
        )
        server = await serve(credentials=credentials)
        transport = connect(server.port, host=host, tls=tls)
        call = await start(transport, "Echo", b"secret" * 100_000).closed()
        assert len(call.messages) == len(server.peers) == (call.code is StatusCode.OK)
        return call.code

    return echo_over_tls


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_any_listed_authority_is_trusted(echo_over_tls, save, host):
    tls = client_tls((save(STRANGER.cert_pem), save(AUTHORITY.cert_pem)))
    assert await echo_over_tls(tls, server_name=host, host=host) is StatusCode.OK


async def test_the_system_s_authorities_are_the_default(echo_over_tls, save, monkeypatch):
    assert await echo_over_tls(client_tls()) is StatusCode.UNAVAILABLE
    monkeypatch.setenv("SSL_CERT_FILE", save(AUTHORITY.cert_pem))
    assert await echo_over_tls(client_tls()) is StatusCode.OK


async def test_another_authority_s_server_is_refused(echo_over_tls, save):
    assert await echo_over_tls(client_tls((save(STRANGER.cert_pem),))) is StatusCode.UNAVAILABLE


async def test_a_certificate_for_another_name_is_refused(echo_over_tls, save):
    tls = client_tls((save(AUTHORITY.cert_pem),))
    assert await echo_over_tls(tls, server_name="other.test") is StatusCode.UNAVAILABLE


async def test_plain_text_does_not_reach_a_tls_server(echo_over_tls):
    assert await echo_over_tls(None) is StatusCode.UNAVAILABLE


async def test_tls_never_falls_back_to_plain_text(server, connect, save):
    transport = connect(server.port, tls=client_tls((save(AUTHORITY.cert_pem),)))
    assert (await start(transport, "Echo").closed()).code is StatusCode.UNAVAILABLE


@pytest.mark.parametrize(
    ("issuer", "expected"), [(AUTHORITY, StatusCode.OK), (STRANGER, StatusCode.UNAVAILABLE)]
)
async def test_mutual_tls_checks_the_client(echo_over_tls, save, issuer, expected):
    leaf = issuer.issue_cert("router.test")
    tls = client_tls(
        (save(AUTHORITY.cert_pem),), save(leaf.cert_chain_pems[0]), save(leaf.private_key_pem)
    )
    assert await echo_over_tls(tls, mutual=True) is expected


async def test_one_file_can_hold_the_certificate_and_its_key(echo_over_tls, save):
    both = AUTHORITY.issue_cert("router.test").private_key_and_cert_chain_pem
    tls = client_tls((save(AUTHORITY.cert_pem),), save(both))
    assert await echo_over_tls(tls, mutual=True) is StatusCode.OK


async def test_mutual_tls_needs_a_client_certificate(echo_over_tls, save):
    tls = client_tls((save(AUTHORITY.cert_pem),))
    assert await echo_over_tls(tls, mutual=True) is StatusCode.UNAVAILABLE
