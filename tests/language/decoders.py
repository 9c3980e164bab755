"""Builds a tiny random model of any decoder-only architecture, and holds its file against eager.

`python -m tests.language.decoders` saves each as it is published, gives the folder to
`vkpte export`, and prints the manual's table.
"""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import runtime_shim
from runtime_shim.generation.decoder import Decoder
from serialization.errors import first_line
from tests.language import sweeps
from vkpte.files.weight_files import open_weights

VOCABULARY, WIDTH, HEADS, DEPTH, WINDOW = 96, 64, 4, 16, 12
PROMPT, STEPS, CONTEXT = 150, 16, 192
TOLERANCE = 1e-3

# Each architecture takes those of these fields that its configuration has.
_SIZES = {
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input emb_size",
    WIDTH: "hidden_size d_model n_embd embedding_size word_embed_proj_dim lru_width mamba_d_ssm "
    "embedding_dim attention_hidden_size block_dim",
    HEADS: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "linear_num_value_heads swa_num_attention_heads linear_num_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    DEPTH: "head_dim v_head_dim kv_channels global_head_dim linear_key_head_dim kv_lora_rank "
    "linear_value_head_dim q_lora_rank hidden_size_per_layer_input swa_head_dim linear_head_dim "
    "mamba_d_head mamba_head_dim index_head_dim mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state "
    "laurel_rank",
    32: "intermediate_size ffn_dim ffn_hidden_size d_ff dff n_inner decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp expert_ffn_hidden_size moe_shared_expert_intermediate_size "
    "dense_intermediate_size prefix_dense_intermediate_size",
    2: "num_key_value_heads num_experts_per_token num_experts_per_tok moe_k moe_topk "
    "linear_num_key_heads swa_num_key_value_heads num_global_key_value_heads zero_expert_num "
    "top_k_experts",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace "
    "num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    WINDOW: "sliding_window attention_chunk_size window_size attention_window_size",
    256: "max_position_embeddings n_positions max_seq_len",
}
_FIELDS = {name: size for size, names in _SIZES.items() for name in names.split()}
_UNSET = "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"
_LAYER_COUNTS = "num_hidden_layers", "n_layer", "n_layers", "num_layers"
_OWN = json.loads(Path(__file__).with_name("decoders.json").read_text())
"""What an architecture needs besides, to be valid at this size or to use all its kinds of layer."""

_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_TOWER |= {"image_size": 28, "patch_size": 14}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": WIDTH,
}
_LLAMA_TOWER = dict.fromkeys(
    ["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32
)
MULTIMODAL = {
    "gemma3": ("gemma3_text", _TOWER),
    "llama4": ("llama4_text", _TOWER | _LLAMA_TOWER),
    "llava": ("llama", _TOWER),
    "mistral3": ("mistral", _TOWER | {"head_dim": 16}),
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
}
"""Models that are published with a vision tower: their text half's architecture, and the tower."""


def architectures():
    """Those with a causal head, and no encoder, masked head or other medium; then `MULTIMODAL`."""
    others = {
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    }
    for name in sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - others):
        parts = transformers.CONFIG_MAPPING[name].sub_configs
        if not any(word in part for part in parts for word in ("text", "vision", "audio")):
            yield name
    yield from MULTIMODAL


def config_of(name, **changes):
    if name in MULTIMODAL:
        text, tower = config_of(MULTIMODAL[name][0], **changes), dict(MULTIMODAL[name][1])
        return transformers.AutoConfig.for_model(
            name, text_config=text.to_dict(), vision_config=tower
        )
    stated = transformers.AutoConfig.for_model(name).to_dict()
    fields = {k: size for k, size in _FIELDS.items() if type(stated.get(k)) is int}
    fields |= {key: _FIELDS[key] for key in _UNSET if stated.get(key, 0) is None}
    if stated.get("num_key_value_heads") and "kv_lora_rank" in stated:
        fields["num_key_value_heads"] = HEADS
        fields.pop("head_dim", None)
    count = next((stated[key] for key in _LAYER_COUNTS if stated.get(key)), 0)
    lists = {k: v for k, v in stated.items() if isinstance(v, list) and len(v) == count > 2}
    # One layer of each kind, and at least two.
    kinds = {repr([v[at] for v in lists.values()]): at for at in reversed(range(count))}
    kept = sorted(kinds.values())[:4] if len(kinds) > 1 else [0, 1]
    fields |= {key: [values[at] for at in kept] for key, values in lists.items()}
    fields |= {key: len(kept) for key in _LAYER_COUNTS if key in stated}
    fields |= {key: 1 for key, id in stated.items() if key.endswith("token_id") and id is not None}
    fields |= _OWN.get(name, {}) | changes
    if "layer_types" in _OWN.get(name, {}) | changes:
        fields["num_hidden_layers"] = len(fields["layer_types"])
    return transformers.AutoConfig.for_model(name, **fields)


def model_of(name, **changes):
    """No weight keeps its initial value, since zeros and ones would hide a dropped one."""
    torch.manual_seed(0)
    config = config_of(name, **changes)
    kind = (
        transformers.AutoModelForImageTextToText
        if name in MULTIMODAL
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        size = kind.from_config(config).num_parameters()
    assert size < 30_000_000, f"it still has {size:,} weights"
    model = kind.from_config(config, dtype=torch.float32)
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += torch.randn_like(parameter) / 10
    return model


def gap_of(model, path, prompt=PROMPT, steps=STEPS):
    """The largest error over a prompt of two chunks and each later step, as a share of a logit."""
    ids = np.random.default_rng(0).integers(2, VOCABULARY, size=prompt + steps).tolist()
    eager = copy.deepcopy(model).float()
    eager.set_attn_implementation("eager")
    expected = eager(torch.tensor([ids]), use_cache=False).logits[0, prompt - 1 :].numpy()
    with runtime_shim.load(path) as program:
        decoder = Decoder(program, "the test")
        got = [decoder.feed(ids[:prompt]), *(decoder.feed([token]) for token in ids[prompt:])]
    return float(np.abs(got - expected).max() / np.abs(expected).max())


def growth_of(model, path):
    """The file's weights as a share of the checkpoint's. The cache's zeros do not count."""
    with open_weights(path) as weights:
        stored = sum(w.size for w in weights if not any(n.startswith("cache.") for n in w.names))
    return stored / sum(parameter.nbytes for parameter in model.parameters())


def exported(model, folder):
    """What `vkpte export` reports of the saved model, or its error."""
    shutil.rmtree(folder / "hf", ignore_errors=True)
    model.save_pretrained(folder / "hf")
    report, said = sweeps.export(folder / "hf", "-o", folder / "m.pte", "--max-context", CONTEXT)
    return report or said.splitlines()[-1]


def verdict(name, folder, dtype=torch.float32):
    try:
        model = model_of(name)
        model(torch.tensor([[2, 3, 4]]), use_cache=False)
        model = model.to(dtype)
    except Exception as error:
        return "not built", first_line(error)
    try:
        if isinstance(report := exported(model, folder), str):
            return "refused", report
        gap = gap_of(model, report["path"])
    except Exception as error:
        return "wrong", first_line(error)
    if not gap <= TOLERANCE:
        return "wrong", f"{gap:.1e} off"
    if on_cpu := {call["operator"] for call in report["cpu_operators"]}:
        return "partly on the CPU", ", ".join(sorted(on_cpu))
    growth = growth_of(model, report["path"])
    return "right", f"{gap:.1e} off, {growth:.2f} times the checkpoint's bytes"


if __name__ == "__main__":
    sweeps.main(__doc__, architectures(), verdict, "float32")
