import hashlib
import io
import json
import shutil
from zipfile import ZipFile

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.simulators import Fault, simulator, until
from tests.support.tiny_model import EOS_ID
from tests.worker.client import PROMPT, Client, request
from tokenway_pipeline.model.tokenizer import Tokenizer


async def test_both_health_services_answer(client):
    assert (await client.HealthCheck(pb.HealthCheckRequest())).healthy
    standard = health_pb2_grpc.HealthStub(client.channel)
    for service in "", "sglang.grpc.scheduler.SglangScheduler":
        reply = await standard.Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == reply.SERVING


async def test_a_default_worker_reports_its_models_figures(client, folder):
    model = await client.GetModelInfo(pb.GetModelInfoRequest())
    assert model.model_path == model.tokenizer_path == model.served_model_name == str(folder)
    assert (model.vocab_size, model.eos_token_ids) == (Tokenizer.load(folder).size, [EOS_ID])
    assert (model.max_context_length, model.max_req_input_len) == (8192, 8186)
    args = (await client.GetServerInfo(pb.GetServerInfoRequest())).server_args
    assert (args["context_length"], args["disaggregation_mode"]) == (None, "null")


async def test_the_operators_choices_are_reported(start):
    worker, client = await start(
        context_length=100,
        served_model_name="m",
        weight_version="v2",
        disaggregation_mode="prefill",
    )
    model = await client.GetModelInfo(pb.GetModelInfoRequest())
    assert (model.served_model_name, model.weight_version) == ("m", "v2")
    assert model.max_req_input_len == 94
    args = (await client.GetServerInfo(pb.GetServerInfoRequest())).server_args
    assert (args["context_length"], args["disaggregation_mode"]) == (100, "prefill")
    assert args["disaggregation_bootstrap_port"] == worker.bootstrap_port != 0


async def test_the_generation_config_gives_sampling_defaults_and_eos_ids(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    config = {"temperature": 0.6, "do_sample": True, "eos_token_id": [0]}
    (model / "generation_config.json").write_text(json.dumps(config))
    async with simulator(model) as worker, Client(worker.port) as client:
        info = await client.GetModelInfo(pb.GetModelInfoRequest())
    assert json.loads(info.default_sampling_params_json) == {"temperature": 0.6}
    assert info.eos_token_ids == [0, EOS_ID]


async def test_the_tokenizer_comes_as_a_zip_with_its_digest(client, folder):
    chunks = [chunk async for chunk in client.GetTokenizer(common_pb2.GetTokenizerRequest())]
    data = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    archive = ZipFile(io.BytesIO(data))
    files = {name: archive.read(name) for name in archive.namelist()}
    assert files == {file.name: file.read_bytes() for file in folder.iterdir()}


async def test_a_simulator_can_do_without_files():
    async with simulator("no/such-model", vocab_size=50) as worker, Client(worker.port) as client:
        assert (await client.generate([1], simulator={"script": [3]})).ids == [3, 49]
        with pytest.raises(grpc.aio.AioRpcError) as failure:
            await client.GetTokenizer(common_pb2.GetTokenizerRequest()).read()
    assert failure.value.code() == grpc.StatusCode.FAILED_PRECONDITION


async def test_other_calls_are_unimplemented_and_leave_the_log_quiet(client, caplog):
    events = client.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest())
    assert await events.code() == grpc.StatusCode.UNIMPLEMENTED
    assert await client.Embed(pb.EmbedRequest()).code() == grpc.StatusCode.UNIMPLEMENTED
    assert not caplog.records


async def test_loads_count_running_requests_and_their_tokens(start):
    worker, client = await start(faults=[Fault("hang", after_tokens=3)], max_total_tokens=64)
    calls = [client.Generate(request()) for _ in range(2)]
    await until(lambda: worker.tokens_generated == 6)
    [load] = (await client.GetLoads(pb.GetLoadsRequest())).loads
    assert (load.num_running_reqs, load.num_waiting_reqs) == (len(calls), 0)
    assert (load.num_used_tokens, load.token_usage) == (2 * (len(PROMPT) + 3), 0.25)


async def test_flushing_needs_an_idle_worker(start):
    worker, client = await start(page_size=2)
    call = client.Generate(request(simulator={"fault": {"kind": "hang"}}))
    await worker.until_running()
    assert not (await client.FlushCache(common_pb2.FlushCacheRequest())).success
    assert (await client.generate()).complete.cached_tokens == 4

    patient = client.FlushCache(common_pb2.FlushCacheRequest(timeout_s=10))
    call.cancel()
    assert (await patient).success
    assert (await client.generate()).complete.cached_tokens == 0
