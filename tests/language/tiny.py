"""Small language models with random weights, and a byte-level tokenizer for them."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from runtime_shim.generation.decoder import Decoder
from tests.comparing import assert_within

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
START, END, VOCABULARY = 256, 257, 258

_SHAPE = {"vocab_size": VOCABULARY, "bos_token_id": START, "eos_token_id": END}
_SHAPE |= {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
_SHAPE |= {"max_position_embeddings": 512, "initializer_range": 0.15}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96}
_FAMILIES = {
    "llama": _GROUPED | {"tie_word_embeddings": True},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 24},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


def model(family="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(_SHAPE | _FAMILIES[family] | changes))
    built = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    built.eval().requires_grad_(False)
    # Biases start as zeros and gains as ones, which would hide a dropped one.
    for parameter in built.parameters():
        if parameter.dim() == 1:
            parameter += torch.randn_like(parameter) / 5
    return built


def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|start|>", eos_token="<|end|>", chat_template=TEMPLATE
    )


def greedy(eager, ids, steps):
    """transformers' own tokens, up to its stop token."""
    ids = torch.tensor([ids])
    options = {"max_new_tokens": steps, "do_sample": False, "pad_token_id": 0}
    result = eager.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return result[0, ids.shape[1] :].tolist()


def assert_decodes_like(eager, program, tolerance=1e-4):
    """Two chunks with padding, then single steps up to the cache's last slot."""
    ids = np.random.default_rng(0).integers(VOCABULARY, size=160).tolist()
    expected = eager(torch.tensor([ids])).logits[0]
    decoder, fed = Decoder(program, "test"), 0
    for end in (157, 158, 159, 160):
        assert_within([decoder.feed(ids[fed:end])], expected[end - 1], tolerance)
        fed = end
