"""Real checkpoints, through the command line."""

import pytest
import torch
import transformers
from PIL import Image

from runtime_shim.generation import Generator
from tests.comparing import assert_within
from tests.language import tiny, vision_models
from vkpte.causal import export_causal
from vkpte.debugging.stored_weights import dequantised
from vkpte.sources.pretrained import Checkpoint

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each asks for a long answer, so that no stop token cuts the comparison short.
PROMPTS = (
    "Why is the sky blue? Explain in detail.",
    "Write a long story about a lighthouse keeper.",
    "def fibonacci(n):",
    "The history of the Roman Empire begins with",
    "List ten things to see in Zürich, and say why.",
)


@pytest.mark.parametrize("name", [SMOLLM2, "distilbert/distilgpt2"])
def test_greedy_tokens_are_eagers(name, vkpte, tmp_path):
    assert vkpte("export", name, "-o", tmp_path / "m.pte", "--json").json["cpu_operators"] == []
    eager = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with Generator(tmp_path / "m.pte") as generator:
        for prompt in PROMPTS:
            ids = tokenizer.encode(prompt)
            if tokenizer.chat_template:
                turns = [{"role": "user", "content": prompt}]
                options = {"add_generation_prompt": True, "return_dict": False}
                ids = tokenizer.apply_chat_template(turns, **options)
            result = generator.generate(prompt, max_tokens=64, temperature=0)
            assert result.tokens == tiny.greedy(eager, ids, 64)
            assert len(result.tokens) == 64


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_logits(kind, tmp_path):
    model, tokenizer = Checkpoint(SMOLLM2).causal_model(), Checkpoint(SMOLLM2).tokenizer()
    ids = torch.tensor([tokenizer.encode(" ".join(PROMPTS))])
    count = ids.shape[1]
    expected = dequantised(model, kind)(ids).logits
    export_causal(
        model, tokenizer, tmp_path / "m.pte", forward=False, quantize=kind, cache_precision="fp32"
    )
    with Generator(tmp_path / "m.pte") as generator:
        for start, end in [(0, count - 1), (count - 1, count)]:
            got = generator.program.run(
                ids[:, start:end], torch.arange(start, end), method="decode"
            )
            assert_within(got, expected[:, end - 1], 1e-3)


def test_smolvlm_says_what_transformers_says_of_a_photograph(vkpte, tmp_path):
    from sklearn.datasets import load_sample_images

    name, path, photo = (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        tmp_path / "m.pte",
        tmp_path / "a.png",
    )
    Image.fromarray(load_sample_images().images[0][:300]).save(photo)
    assert vkpte("export", name, "-o", path, "--json").json["check"]["checked"]
    flags = "--image", photo, "--prompt", "Describe this.", "--max-tokens", 24, "--json"
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    messages = [vision_models.user({"type": "image", "image": Image.open(photo)}, "Describe this.")]
    expected, _ = vision_models.expected_of(model, processor, messages, 24)
    assert vkpte("generate", path, *flags).json["tokens"] == expected
