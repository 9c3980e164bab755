import pytest

from tests.language import tiny
from vkpte.cli import run_app


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    """`tiny.model()` with its tokenizer, exported from the folder beside it by the command line."""
    folder = tmp_path_factory.mktemp("chat")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    with pytest.raises(SystemExit) as stop:
        run_app(["export", str(folder), "-o", str(folder / "chat.pte"), "--max-context", "96"])
    assert not stop.value.code
    return folder / "chat.pte"
