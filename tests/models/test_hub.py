"""Checkpoints on a hub, which a server on loopback stands in for."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.language import tiny
from tests.models.checkpoints import bert, save, tokenizer

COMMITS = {"main": "a" * 40, "old": "b" * 40}
# The hub's client reads its address as it is imported, so the loads get a process of their own.
LOADS = """
import json, sys, time
from serialization import VkpteError
from vkpte.sources.pretrained import Checkpoint
from vkpte.sources import load_source

time.sleep = lambda _: None  # The client waits between its attempts.
for line in sys.stdin:
    name, revision = json.loads(line)
    try:
        if name.startswith("chat"):
            answer = sorted(Checkpoint(name, revision).generation_tokenizer().chat_template)
        else:
            source = load_source(name, revision=revision, task=True)
            answer = json.loads(source.objects["task.json"])
    except VkpteError as error:
        answer = str(error)
    print(json.dumps(answer), flush=True)
"""


class Hub(BaseHTTPRequestHandler):
    """A repository is FOLDER/MANNER. The manner may name a file, whose download then fails."""

    def do_GET(self):
        parts = self.path.partition("?")[0].strip("/").removeprefix("api/models/").split("/")
        folder, manner, action, revision, *names = [*parts, "revision", "main"][
            : max(len(parts), 4)
        ]
        branch = next((name for name, id in COMMITS.items() if revision in (name, id)), None)
        if manner in ("GatedRepo", "RepoNotFound"):
            return self.reply(401, code=manner)
        if branch is None:
            return self.reply(404, code="RevisionNotFound")
        path = self.server.root.joinpath(folder, branch, *names)
        if names and manner == names[-1]:
            return self.reply(500)
        if not path.exists():
            return self.reply(404, code=None if manner == "mirror" else "EntryNotFound")
        if action == "resolve":
            return self.reply(200, path.read_bytes(), commit=COMMITS[branch])
        listed = [
            {"type": "file", "path": "/".join([*names, file.name]), "size": 1, "oid": "0"}
            for file in path.iterdir()
        ]
        info = {"id": f"{folder}/{manner}", "sha": COMMITS[branch], "siblings": []}
        return self.reply(200, json.dumps(listed if action == "tree" else info).encode())

    do_HEAD = do_GET

    def reply(self, status, body=b"", code=None, commit=None):
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "Content-Length": len(body)}
        for name, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    for branch in COMMITS:
        folder = save(root / "bert" / branch, bert(id2label={0: branch}), tokenizer())
        shared = {
            "model_type": "CrossEncoder",
            "prompts": {"q": branch},
            "default_prompt_name": "q",
        }
        (folder / "config_sentence_transformers.json").write_text(json.dumps(shared))
    chat = tiny.tokenizer()
    chat.chat_template = {"default": tiny.TEMPLATE, "tool_use": tiny.TEMPLATE}
    save(root / "chat" / "main", tiny.model(num_hidden_layers=1).config, chat)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if "HF_" not in name}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(root / "home"),
        }
        environment |= {
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", LOADS], env=environment, **pipes) as process:

            def ask(name, revision=None):
                print(json.dumps([name, revision]), file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            yield ask
        server.shutdown()


def test_every_file_comes_from_the_revision(load):
    for name, revision, branch in [
        ("bert/good", None, "main"),
        ("bert/good", "old", "old"),
        ("bert/mirror", COMMITS["old"], "old"),
    ]:
        task = load(name, revision)
        assert (task["labels"], task["text"]["default_prompt"]) == ([branch], branch)
    assert load("chat/good") == ["default", "tool_use"]
    assert "has no revision 'nosuch'" in load("bert/good", "nosuch")


def test_a_failed_download_is_not_a_missing_file(load):
    for name in [
        *("bert/config.json", "bert/modules.json", "bert/config_sentence_transformers.json"),
        *(
            "bert/tokenizer_config.json",
            "chat/chat_template.jinja",
            "chat/additional_chat_templates",
        ),
    ]:
        message = load(name)
        assert f"did not give {name.partition('/')[2]}" in message and "500" in message


def test_a_closed_repository_says_how_to_log_in(load):
    gated, private = load("bert/GatedRepo"), load("bert/RepoNotFound")
    assert "is gated" in gated and "hf auth login" in gated
    assert "if it is private" in private and "hf auth login" in private
