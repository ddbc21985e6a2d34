"""What all the examples share."""

import http.server
import io
import threading
import unicodedata

import pytest
from support import ROOT, python

from parts import program
from parts.program import ExampleError


def test_printable_leaves_no_control_character_but_newline_and_tab():
    shown = program.printable("".join(map(chr, range(0x3000))))
    assert {each for each in shown if unicodedata.category(each) == "Cc"} == {"\n", "\t"}
    assert program.printable("naïve 漢字 👩\u200d🚀\\\n") == "naïve 漢字 👩\u200d🚀\\\n"


def test_text_that_the_locale_cannot_encode(monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "latin-1", newline="\n"))
    monkeypatch.setattr("sys.argv", ["example", "--json"])
    program.run(lambda _: print("é漢\udcff", flush=True), program.parser_for(None, ""))
    assert output.buffer.getvalue() == b"\xe9\\u6f22\\udcff\n"


@pytest.mark.parametrize("model", ["~nobody-of-this-name/model", "./" + "a" * 5000], ids=["home", "long"])
def test_a_path_that_cannot_exist(model):
    with pytest.raises(ExampleError, match="does not exist"):
        program.locate(model)


@pytest.mark.parametrize(
    ("status", "code", "reason"), [(403, "GatedRepo", "gated repo"), (404, "RepoNotFound", "Repository Not Found")]
)
def test_a_hub_error_keeps_its_reason(tmp_path, status, code, reason):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Error-Message", "Ask the authors.")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path, "no_proxy": "127.0.0.1"}
        done = python(ROOT / "examples/llama.py", "--backend", "numpy", "--model", "a/b", HF_HUB_OFFLINE=0, **variables)
        hub.shutdown()
    assert done.returncode == 2 and reason in done.stderr and "Ask the authors." in done.stderr
    assert done.stderr.count("\n") == 1
