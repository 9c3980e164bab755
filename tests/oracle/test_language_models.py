"""Language models with target="stock": C++'s own cache, its LLM runner, and large tables."""

import pytest
import tokenizers
import torch
from torch import nn
from torch.export import Dim

import runtime_shim
from runtime_shim.generation import Generator
from serialization import ExportError, InputError
from serialization.vk.operator_names import WITH_KV_CACHE
from tests.comparing import assert_within
from tests.export.checks import Model, weight
from tests.language import tiny
from tests.oracle.test_stock_target import check, run  # noqa: F401
from vkpte.causal import export_causal
from vkpte.cli import run_app
from vkpte.debugging.stored_weights import dequantised
from vulkan_backend.stock import storage

# Chunks and single tokens. The last is padded past the end of the cache.
STEPS = [range(5), [5], [6], [7, 8, 9, 9, 9], [10], range(11, 21), [21, 22, 22, 22], [20]]
PROMPT = "Once upon a time"


def assert_decodes(run, model, path, method="decode", tolerance=1e-4):  # noqa: F811
    ids = torch.randint(tiny.START, (1, 23), generator=torch.Generator().manual_seed(0))
    logits = model(ids).logits
    calls = [(ids[:, step], torch.tensor(step)) for step in map(list, STEPS)]
    for outputs, step in zip(run(path, calls, method=method), STEPS, strict=True):
        assert_within(outputs, logits[:, step[-1]], tolerance)


def export_tiny(model, folder, **options):
    options = {"max_context": 23, "forward": False, "target": "stock"} | options
    report = export_causal(model, None, folder / "m.pte", **options)
    assert report.stock.runs and not report.cpu_operators, str(report)
    return report


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


HALF = {"precision": "fp16"}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}


@pytest.mark.parametrize(
    ("family", "changes", "options", "layers"),
    [
        ("qwen2", WINDOWED | {"sliding_window": 4}, {}, 1),
        slow("gpt2", {}, {}, 2),  # Its scale is not the usual one.
        slow("gpt2", {"attn_implementation": "eager"}, {}, 2),
        slow("qwen3", {"head_dim": 6}, {}, 0),
        slow("llama", {}, HALF, 2),
        slow("llama", {}, HALF | {"cache_precision": "fp16"}, 2),
    ],
)
def test_plain_layers_use_the_runtimes_cache(run, family, changes, options, layers, tmp_path):  # noqa: F811
    model = tiny.model(family, **changes)
    report = export_tiny(model, tmp_path, **options)
    assert report.delegated.get(WITH_KV_CACHE, 0) == layers
    assert any("rewrite their whole cache" in note for note in report.notes) == (layers < 2)
    assert_decodes(run, model, report.path, tolerance=5e-2 if options else 1e-4)


@pytest.fixture(scope="module")
def for_runner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runner")
    (model := tiny.model()).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    flags = "--max-context", "200", "--target", "stock", "--llm-runner"
    with pytest.raises(SystemExit) as stop:
        run_app(["export", str(folder), "-o", str(folder / "m.pte"), *flags])
    assert not stop.value.code
    return model, folder


def test_the_runners_file_has_its_methods_and_generates_here_too(for_runner):
    model, folder = for_runner
    program = runtime_shim.Runtime.get().load_program(folder / "m.pte")
    values = {n: program.load_method(n).execute([]) for n in program.method_names - {"forward"}}
    assert values == {
        "use_kv_cache": [True],
        "enable_dynamic_shape": [True],
        "get_max_seq_len": [128],
        "get_max_context_len": [200],
        "get_vocab_size": [tiny.VOCABULARY],
        "get_bos_id": [tiny.START],
        "get_eos_ids": [tiny.END],
    }
    with Generator(folder / "m.pte") as generator:
        reply = generator.generate(PROMPT, raw=True, temperature=0, max_tokens=6)
    assert reply.tokens == tiny.greedy(model, tiny.tokenizer().encode(PROMPT), 6)


@pytest.mark.parametrize("length", [9, 140], ids=["short", "two chunks"])
def test_the_wheels_llm_runner(for_runner, length, oracle, tmp_path):
    model, folder = for_runner
    # Random bytes are not valid text, so here each token is one letter.
    letters = [chr(0x4E00 + token) for token in range(tiny.VOCABULARY)]
    vocabulary = tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, [])
    tokenizers.Tokenizer(vocabulary).save(str(path := tmp_path / "tokenizer.json"))
    ids = torch.randint(tiny.START, (length,)).tolist()
    pieces = oracle.generate(folder / "m.pte", path, "".join(letters[at] for at in ids), 8)
    assert pieces == [letters[token] for token in tiny.greedy(model, ids, 8)]


def test_what_the_runner_cannot_take_is_refused(tmp_path):
    path, options = tmp_path / "m.pte", {"llm_runner": True, "target": "stock"}
    with pytest.raises(InputError, match="forward=False"):
        export_causal(None, None, path, forward=False, **options)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny.model(rope_parameters=rope, num_hidden_layers=1)
    with pytest.raises(ExportError, match="at most 512"):
        export_causal(model, None, path, max_context=600, **options)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_table_past_the_buffer_limit_is_split(run, quantize, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(storage, "BUFFER_BYTES", 6000 if quantize else 30_000)
    table, head = nn.Embedding(100, 160), nn.Linear(160, 100)
    head.weight = table.weight
    model = Model(lambda m, ids: m.head(m.table(ids).tanh()), table=table, head=head)
    if quantize == "int8":
        model.body = lambda m, ids: m.table(ids)  # Its linear layer is split by another rule.
    calls = [(torch.randint(100, (1, length)),) for length in (3, 1, 4)]
    options = {"dynamic": [{1: Dim("n", max=4)}], "quantize": quantize, "tolerance": 1e-4}
    like = dequantised(model, quantize, target="stock") if quantize else None
    report = check(run, tmp_path, model, *calls, like=like, **options)
    assert report.delegated["aten.cat.default"] == 1
    assert quantize or report.weight_bytes < 1.1 * table.weight.nbytes


def test_a_product_with_a_matrix_past_the_limit(run, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(storage, "BUFFER_BYTES", 8000)
    model = Model(lambda m, x: x @ m.matrix, matrix=weight(70, 50))
    report = check(run, tmp_path, model, (torch.randn(3, 70),))
    assert report.delegated["aten.linear.default"] == 3
