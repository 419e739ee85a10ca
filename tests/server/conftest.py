import pytest

from tests.support import tiny
from tests.support.operating import in_process
from tests.support.scripted import speak, with_template
from unmask.frontend.runtime import Options, Runtime
from unmask.server.http.auth import Auth

THINKS_IF_ASKED = tiny.TEMPLATE + "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"


class ScriptedServer:
    """A server with the keys "one" and "two", over a tiny model that can be told what to say."""

    def __init__(self, runtime, http):
        self.runtime, self.http, self.url = runtime, http, str(http.base_url)
        self.http.headers["x-api-key"] = "one"

    def say(self, text):
        self._prompts = speak(self.runtime, text)

    def improvise(self):
        vars(self.runtime.backend).pop("run")

    @property
    def prompt(self):
        return self.runtime.tokenizer.decode(self._prompts[-1], controls=True)


@pytest.fixture(scope="module")
def scripted_server(tmp_path_factory):
    folder = with_template(tmp_path_factory.mktemp("agents"), THINKS_IF_ASKED, words=["<think>", "</think>"])
    runtime = Runtime(folder, Options(backend="native", threads=1))
    with in_process(runtime, Auth(["one", "two"])) as http:
        yield ScriptedServer(runtime, http)
    runtime.close()


@pytest.fixture
def scripted(scripted_server):
    scripted_server.say("Hi there, 🌍!")
    return scripted_server
