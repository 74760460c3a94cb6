"""Several models on one server: how a request chooses one, and how they share the memory."""

import asyncio
import gc
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import numpy as np
import ollama
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from steelyard.engine import opening
from steelyard.server import limits, listing
from steelyard.server.errors import ApiError
from support import chat, hub, tiny
from support.command import steelyard
from support.serving import serve_command, serving, until

PROMPT = [1, 2, 3]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", autouse=True)
def quick_collections(folders):
    """As in `steelyard serve`. Otherwise the collection after each load would go through all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each of the models a, b and c, with the token that `transformers` puts after the prompt."""
    home = tmp_path_factory.mktemp("several")
    found = {}
    for seed, name in enumerate("abc", 1):
        model = tiny.build(seed=seed, max_position_embeddings=65_536)
        found[name] = chat.add_tokenizer(tiny.save(model, home / name)), tiny.logits(model, PROMPT)[-1]
    return found


@pytest.fixture(scope="module")
def paths(folders):
    return [path for path, _ in folders.values()]


@pytest.fixture(scope="module")
def ask(folders):
    """Sends a request, and checks that the weights of the model that it names have answered."""

    def asked(server, name):
        body = {"model": name, "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        response = server.http.post("/v1/completions", json=body)
        if response.is_success:
            logits = folders[name][1]
            expected = logits.max() - np.logaddexp.reduce(logits)
            assert response.json()["choices"][0]["logprobs"]["token_logprobs"] == [pytest.approx(expected, abs=0.02)]
        return response.status_code

    return asked


@pytest.fixture(scope="module")
def roomy(paths):
    with serving(paths[0], others=paths[1:], name=None) as server:
        yield server


@pytest.fixture(scope="module")
def room_for(roomy, paths):
    def server(count, models=paths, **options):
        memory = count * roomy.host.first.planned_bytes + (1 << 20)
        return serving(models[0], others=models[1:], name=None, memory=memory, **options)

    return server


def loaded(server):
    return "".join(model.id for model in server.client.models.list() if model.loaded)


def waiting(server):
    return "".join(claim.listed.name for claim in server.host.residency._waiting.copy())


def is_leaving(server, name):
    return server.host.residency.residents[server.host.find(name)].is_leaving


def test_every_api_lists_the_models_and_runs_the_one_that_is_named(roomy, paths):
    claude = anthropic.Anthropic(base_url=roomy.url, api_key="none", max_retries=0)
    llama = ollama.Client(roomy.url)
    assert loaded(roomy) == "".join(model.id for model in claude.models.list()) == "abc"
    assert [model.model for model in llama.list().models] == ["a:latest", "b:latest", "c:latest"]
    requests = [
        lambda name: roomy.chat(model=name, max_tokens=1),
        lambda name: roomy.complete(model=name, max_tokens=1),
        lambda name: roomy.client.responses.create(model=name, input="Hello", max_output_tokens=1),
        lambda name: claude.messages.create(model=name, messages=HELLO, max_tokens=1),
        lambda name: llama.chat(name, HELLO, options={"num_predict": 1}),
        lambda name: llama.generate(name, "Hello", options={"num_predict": 1}),
    ]
    for asked, chosen in [("a", "a"), ("B", "b"), ("c:latest", "c"), (str(paths[1]), "b")]:
        for request in requests:
            before = roomy.loaded(chosen).core.generated_tokens
            assert request(asked).model in (chosen, asked)
            assert roomy.loaded(chosen).core.generated_tokens == before + 1
    assert requests[3]("claude-haiku-4-5").model == requests[0]("").model == "a"

    families = text_string_to_metric_families(roomy.http.get("/metrics").text)
    metrics = {(each.name, each.labels.get("model")): each.value for family in families for each in family.samples}
    for name, count in {"a": 8, "b": 12, "c": 6}.items():
        assert metrics["steelyard_generated_tokens_total", name] == metrics["steelyard_requests_total", name] == count
        assert roomy.http.get("/plan", params={"model": name}).json()["live"]["generated_tokens"] == count


def test_a_request_cannot_name_a_model_that_the_operator_did_not(roomy, chatty):
    for name in (str(chatty), f"{roomy.host.first.source.model}/../b", "org/name"):
        response = roomy.http.post("/v1/completions", json={"model": name, "prompt": PROMPT})
        assert response.status_code == 404 and response.json()["error"]["message"].endswith("it has a, b, c")
        assert roomy.http.get("/plan", params={"model": name}).status_code == 404


def test_by_default_each_has_a_cache_of_one_context_of_32k(paths):
    with serving(paths[0], others=paths[1:2], context=None, memory=8 << 30) as server:
        plan = server.http.get("/plan?model=b").json()["plan"]
    assert plan["context"] == plan["cache_tokens"] == 32_768


def test_the_longest_idle_makes_room_and_looking_is_not_using(room_for, ask):
    with room_for(2) as server:
        llama = ollama.Client(server.url)
        assert (loaded(server), ask(server, "b"), ask(server, "a")) == ("ab", 200, 200)
        for name in "bc":
            figures = server.http.get("/plan", params={"model": name}).json()
            assert (figures["model"], figures["live"] is None, figures["loaded"]) == (name, name == "c", ["a", "b"])
            assert llama.show(name).modelinfo["general.basename"] == name
            assert server.client.models.retrieve(name).max_model_len == figures["plan"]["context"] == 1024

        left = weakref.ref(server.loaded("b").text_processor.tokenizer)
        assert (ask(server, "c"), loaded(server)) == (200, "ac")
        assert [model.model for model in llama.ps().models] == ["a:latest", "c:latest"]
        until(lambda: left() is None)

        assert [llama.generate(name, keep_alive=0).done_reason for name in "ab"] == ["unload", "unload"]
        assert (llama.generate("b").done_reason, loaded(server)) == ("load", "bc")


def test_an_idle_model_goes_before_one_in_use(room_for, ask):
    with room_for(2) as server, ThreadPoolExecutor() as pool:
        with server.gated("a"):
            running = pool.submit(ask, server, "a")
            until(lambda: server.sequences)
            assert (ask(server, "b"), ask(server, "c"), loaded(server)) == (200, 200, "ac")
        assert running.result() == 200


def test_a_reply_finishes_before_its_model_goes_and_models_take_turns(room_for, ask, caplog):
    caplog.set_level("INFO", "steelyard.server")
    with room_for(1) as server, ThreadPoolExecutor(8) as pool:
        with server.gated("a"):
            asked = [pool.submit(ask, server, "a")]
            until(lambda: server.sequences)
            asked.append(pool.submit(ask, server, "b"))
            until(lambda: is_leaving(server, "a"))
            for count, name in enumerate("acb", 2):
                asked.append(pool.submit(ask, server, name))
                until(lambda count=count: len(waiting(server)) == count)
            assert (loaded(server), server.http.get("/health").status_code) == ("a", 200)
        assert [each.result() for each in asked] == [200] * 5
    assert [line.split()[1] for line in caplog.messages if line.startswith("loaded")] == ["b,", "a,", "c,"]


def test_a_stream_that_waits_long_for_its_model_is_kept_alive_in_every_api(room_for, ask, monkeypatch):
    monkeypatch.setattr(limits, "SILENT_WAIT_S", 0.01)
    monkeypatch.setattr(limits, "KEEP_ALIVE_S", 0.01)

    def read(stream, text):
        try:
            return stream([{"role": "user", "content": text}])
        except (openai.APIError, anthropic.APIError, ollama.ResponseError) as error:
            return str(error)

    def chat_completion(messages):
        usage = {"include_usage": True}
        *_, last = server.chat(model="b", messages=messages, max_tokens=1, stream=True, stream_options=usage)
        return last.usage.completion_tokens

    def response(messages):
        with server.client.responses.stream(model="b", input=messages, max_output_tokens=1) as stream:
            *_, last = stream
        return last.response.usage.output_tokens

    def message(messages):
        with claude.messages.stream(model="b", messages=messages, max_tokens=1) as stream:
            return stream.get_final_message().usage.output_tokens

    def ollama_chat(messages):
        *_, last = ollama.Client(server.url).chat("b", messages, stream=True, options={"num_predict": 1})
        assert last.total_duration > last.load_duration > 0
        return last.eval_count

    with room_for(1) as server, ThreadPoolExecutor(9) as pool:
        claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        streams = (chat_completion, response, message, ollama_chat)
        with server.gated("a"):
            running = pool.submit(ask, server, "a")
            until(lambda: server.sequences)
            served = [pool.submit(read, stream, "Hello") for stream in streams]
            refused = [pool.submit(read, stream, "x" * 2000) for stream in streams]
            until(lambda: len(waiting(server)) == 8)
            with server.posted({"model": "b", "prompt": PROMPT, "stream": True}) as connection:
                assert all(connection.recv(1 << 16) for _ in range(5))
        assert (running.result(), [each.result() for each in served]) == (200, [1] * 4)
        assert all(re.search(r"\b1,?024\b", each.result()) for each in refused)
        until(lambda: server.holds_nothing)


def test_a_bad_request_unloads_nothing_and_a_short_wait_keeps_its_status(room_for):
    with room_for(1) as server:
        unknown = server.http.post("/v1/responses", json={"model": "b", "input": "Hi", "previous_response_id": "none"})
        assert (unknown.is_client_error, loaded(server)) == (True, "a")
        too_long = server.http.post("/v1/completions", json={"model": "b", "prompt": [1] * 2000, "stream": True})
        assert (too_long.status_code, loaded(server)) == (400, "b")


def test_a_client_that_stops_waiting_costs_the_others_nothing(room_for, ask):
    with room_for(1) as server, ThreadPoolExecutor() as pool:
        first = server.loaded("a")
        with server.gated("a"):
            running = pool.submit(ask, server, "a")
            until(lambda: server.sequences)
            with server.posted({"model": "b", "prompt": PROMPT}):
                until(lambda: is_leaving(server, "a"))
                behind = pool.submit(ask, server, "a")
                until(lambda: waiting(server) == "ba")
            until(lambda: server.sequences == 2)
        assert (running.result(), behind.result(), server.loaded("a")) == (200, 200, first)
        until(lambda: server.holds_nothing)


def test_a_model_whose_last_step_never_returns_makes_the_server_unhealthy(room_for, ask, monkeypatch):
    with room_for(1) as server, ThreadPoolExecutor() as pool:
        stepper = server.host.residency.residents[server.host.first].stepper
        with server.gated("a") as gate:
            with server.posted({"prompt": PROMPT}):
                until(gate.reached.is_set)
            asked = pool.submit(ask, server, "b")
            until(lambda: stepper._stopped_by)
            monkeypatch.setattr(limits, "STEP_S", 0)
            until(lambda: server.http.get("/health").status_code == 503)
        assert (asked.result(), loaded(server)) == (200, "b")


def test_stopping_refuses_those_who_wait_and_loads_nothing_more(room_for, ask):
    with room_for(1) as server, ThreadPoolExecutor() as pool:
        residency = server.host.residency
        with server.gated("a"):
            asked = [pool.submit(ask, server, "a")]
            until(lambda: server.sequences)
            asked.append(pool.submit(ask, server, "b"))
            until(lambda: is_leaving(server, "a"))
            stopping = asyncio.run_coroutine_threadsafe(residency.stop(ApiError(503, "")), server.host.lost.get_loop())
            assert [each.result() for each in asked] == [503, 503]
            assert ask(server, "c") == 503  # as for a request that was being parsed when the signal came
        stopping.result()
        assert loaded(server) == "a"


def test_a_reader_that_has_stalled_does_not_keep_its_model(room_for, ask):
    body = {"prompt": PROMPT, "max_tokens": 64, "min_tokens": 64, "n": 4, "logprobs": 20, "stream": True}
    with room_for(1) as server, server.posted(body):
        until(lambda: server.sequences)
        assert (ask(server, "b"), loaded(server)) == (200, "b")


def test_a_refusal_or_a_failed_load_loses_nothing(room_for, paths, ask, tmp_path, monkeypatch):
    @contextmanager
    def read_or_fail(model, *arguments, real=opening.weights_of):
        with real(model, *arguments) as reader:
            yield reader
        if model.checkpoint.name == str(paths[1]):
            raise OSError("the disk went away")

    with room_for(1, [*paths[:2], shutil.copytree(paths[2], tmp_path / "c")]) as server:
        first = server.loaded("a")
        shutil.rmtree(tmp_path / "c")
        assert (ask(server, "c"), server.loaded("a")) == (503, first)
        with monkeypatch.context() as patch:
            patch.setattr(opening, "weights_of", read_or_fail)
            assert (ask(server, "b"), loaded(server), ask(server, "a")) == (500, "a", 200)
        assert ask(server, "b") == server.http.get("/health").status_code == 200


def test_memory_that_other_programs_have_taken_is_not_planned_for(paths, ask, monkeypatch):
    with serving(paths[0], others=paths[1:], name=None) as server:
        ollama.Client(server.url).generate("c", keep_alive=0)
        size = server.host.first.planned_bytes
        for models, status, after in [(0.5, 503, "ab"), (2.5, 200, "bc")]:
            free = int(models * size) - psutil.Process().memory_info().rss
            monkeypatch.setattr(listing, "available_memory", lambda free=free: free)
            assert (ask(server, "c"), loaded(server)) == (status, after)


def test_a_swap_replaces_the_first_of_several(room_for, paths, ask):
    with room_for(2, paths[:2], swappable=paths[2:]) as server:
        assert ask(server, "c") == 404
        assert server.http.post("/admin/model", json={"model": "c"}).json()["loaded"] == ["c", "b"]
        assert [ask(server, name) for name in "abc"] == [404, 200, 200]


@pytest.mark.slow
def test_a_crowd_that_wants_every_model_is_all_served(fast_device, paths, ask):
    """One model is loaded while another steps."""
    names = np.random.default_rng(0).choice(list("abc"), 40).tolist()
    with serving(paths[0], device=fast_device) as alone:
        memory = 2 * alone.host.first.planned_bytes + (1 << 20)
    several = serving(paths[0], others=paths[1:], name=None, device=fast_device, memory=memory)
    with several as server, ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda name: ask(server, name), names)) == {200}
        assert len(loaded(server)) == 2


@pytest.mark.slow
def test_with_no_model_it_serves_what_is_downloaded_and_never_asks_the_hub(paths, ask, tmp_path):
    with hub.serving({"org/a": paths[0], "org/b": paths[1]}) as mock:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{mock.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        assert "no model is downloaded" in steelyard("serve", "--port=0", env=env, status=2).stderr
        with serve_command("org/a", "org/b", "--device=cpu", name=None, env=env) as named:
            mock.log.clear()
            with serve_command("--device=cpu", name=None, env=env) as server:
                assert (loaded(server), ask(server, "b"), loaded(server)) == ("", 200, "b")
                assert server.chat(model="org/b", max_tokens=1).model == "b"
                ollama.Client(named.url).generate("a", keep_alive=0)
                shutil.rmtree(tmp_path / "models--org--a")
                assert ask(server, "a") == ask(named, "a") == 503
        assert not mock.log


@pytest.mark.slow
def test_unloading_gives_the_memory_back(paths, tmp_path):
    large = tiny.save(tiny.build(vocab_size=150_000), tmp_path / "large")
    with serve_command(paths[0], large, "--device=cpu", "--context=256", name=None) as server:
        llama = ollama.Client(server.url)
        weights = server.http.get("/plan?model=large").json()["plan"]["ranks"][0]["weights"]
        resident = []
        for keep_alive in (0, None, 0, None, 0):
            llama.generate("large", keep_alive=keep_alive)
            resident.append(psutil.Process(server.process.pid).memory_info().rss)
    assert min(resident[1::2]) - max(resident[::2]) > weights > 100 << 20
