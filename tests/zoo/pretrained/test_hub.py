"""The hub's refusals, from a server on loopback, through the hub's real client."""

import http.server
import threading

import huggingface_hub
import pytest

from zoo.pretrained import hub

ANSWERS = {"gated": (401, "GatedRepo"), "limited": (429, ""), "pickled": (404, "EntryNotFound")}


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = ANSWERS[self.path.split("/")[2]]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def refusing_hub(monkeypatch, tmp_path):
    download = huggingface_hub.hf_hub_download
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client waits and tries again
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        own = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *words: download(*words, **own))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [("gated", "Accept its terms"), ("limited", "Try again in a few minutes"), ("pickled", r"\.bin files are pickles")],
)
def test_each_refusal_names_its_way_out(name, message):
    with pytest.raises(ValueError, match=message):
        hub.tensors(f"owner/{name}")


def test_a_refusal_is_not_taken_for_a_missing_file():
    assert not hub.has("owner/pickled", "tokenizer.json")
    with pytest.raises(ValueError, match="limiting downloads"):
        hub.has("owner/limited", "tokenizer.json")
