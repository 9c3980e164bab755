"""LoRA adapters at run time, against PEFT's own models."""

import json
import shutil
import threading

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from runtime_shim.generation import Generator
from serialization import FileError, InputError, UnsupportedError
from tests.comparing import assert_within
from tests.language import decoders, pairs, tiny
from vkpte.causal import export_causal
from vkpte.causal.widening import in_float32
from vkpte.debugging.stored_weights import dequantised
from vkpte.seq2seq import export_seq2seq

PROMPT = "Once upon a time"
IDS = tiny.tokenizer().encode(PROMPT)
CONFIGS = {
    "some": {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]},
    "all": {"r": 8, "target_modules": "all-linear", "use_rslora": True}
    | {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 3}},
}


def adapted(base, folder, dtype=torch.float32, **config):
    model = peft.get_peft_model(base, peft.LoraConfig(**config)).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            parameter.normal_(0, 0.1)
        if "lora_" in name:
            parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder)
    return model.float()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    options = {"max_context": 64, "forward": False, "lora_rank": 8}
    export_causal(tiny.model(), tiny.tokenizer(), folder / "m.pte", **options)
    return folder


def test_two_adapters_over_one_file(folder):
    models = {name: adapted(tiny.model(), folder / name, **CONFIGS[name]) for name in CONFIGS}
    replies = set()
    with Generator(folder / "m.pte") as generator:
        generator.generate(PROMPT, raw=True, max_tokens=1)
        read = generator.program.stats.weight_bytes_read
        for name in "all", "some", None:
            generator.set_adapter(name and folder / name)
            reply = generator.generate(PROMPT, raw=True, max_tokens=12)
            assert reply.tokens == tiny.greedy(models.get(name) or tiny.model(), IDS, 12)
            assert reply.cached_tokens == 0
            replies.add(reply.text)
            # The other switches read the zeros of the layers that they leave out.
            assert name != "all" or generator.program.stats.weight_bytes_read == read
    assert len(replies) == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tying", [False, True])
def test_the_head_and_the_embedding(folder, tmp_path, tying):
    config = {"target_modules": ["embed_tokens", "lm_head", "q_proj"], "ensure_weight_tying": tying}
    expected = adapted(tiny.model(), tmp_path, r=3, **config)(torch.tensor([IDS])).logits[0, -1]
    with Generator(folder / "m.pte") as generator:
        generator.set_adapter(tmp_path)
        assert_within([generator.logits(PROMPT, raw=True)], expected, 1e-4)
        assert generator._decoder.draft_room(0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_scaled_embedding_of_a_quantised_model(tmp_path):
    options = {"max_context": 64, "forward": False, "lora_rank": 2, "cache_precision": "fp32"}
    export_causal(
        decoders.model_of("gemma", vocab_size=258),
        tiny.tokenizer(),
        tmp_path / "m.pte",
        quantize="int8",
        **options,
    )
    model = adapted(
        decoders.model_of("gemma", vocab_size=258),
        tmp_path / "a",
        r=2,
        target_modules=["embed_tokens"],
    )
    with Generator(tmp_path / "m.pte") as generator:
        generator.set_adapter(tmp_path / "a")
        found = generator.logits(PROMPT, raw=True)
    assert_within([found], model(torch.tensor([IDS])).logits[0, -1], 0.05)


def test_a_multimodal_adapter_serves_the_text_half(folder, tmp_path):
    model = adapted(tiny.model(), tmp_path, **CONFIGS["some"])
    saved = load_file(path := tmp_path / "adapter_model.safetensors")
    tower = {n.replace(".layers", ".vision_tower.layers"): w.clone() for n, w in saved.items()}
    save_file(
        {n.replace(".layers", ".language_model.layers"): w for n, w in saved.items()} | tower, path
    )
    with Generator(folder / "m.pte") as generator:
        generator.set_adapter(tmp_path)
        assert generator.generate(PROMPT, raw=True, max_tokens=6).tokens == tiny.greedy(
            model, IDS, 6
        )
        save_file(tower, path)
        with pytest.raises(InputError, match="no weights for the layers"):
            generator.set_adapter(tmp_path)


def test_a_conversation_belongs_to_its_adapter(folder, tmp_path):
    model = adapted(tiny.model(), tmp_path, **CONFIGS["some"])
    with Generator(folder / "m.pte") as generator, generator.conversation() as chat:
        chat.generate(PROMPT, raw=True, max_tokens=1)
        generator.set_adapter(tmp_path)
        reply = chat.generate(PROMPT, raw=True, max_tokens=6)
        assert (reply.tokens, reply.cached_tokens) == (tiny.greedy(model, IDS, 6), 0)
        generator.set_adapter(None)
        chat.save(tmp_path / "saved")
        with pytest.raises(InputError, match="another adapter"):
            generator.conversation(tmp_path / "saved")
        generator.set_adapter(tmp_path)
        assert (
            generator.conversation(tmp_path / "saved")
            .generate(PROMPT, raw=True, max_tokens=1)
            .cached_tokens
        )


def test_a_reply_has_one_adapter(folder):
    models = {name: adapted(tiny.model(), folder / name, **CONFIGS[name]) for name in CONFIGS}
    expected = {name: tiny.greedy(model, IDS, 12) for name, model in models.items()}
    with Generator(folder / "m.pte") as generator:
        generator.set_adapter(folder / "some")
        switch, waited = threading.Thread(target=generator.set_adapter, args=[folder / "all"]), []

        def midway(ids, _):
            if len(ids) == len(IDS) + 2:
                switch.start()
                switch.join(0.5)
                waited.append(switch.is_alive())

        reply = generator.generate(PROMPT, raw=True, max_tokens=12, logits_processor=midway)
        switch.join()
        assert (reply.tokens, waited) == (expected["some"], [True])

        stream = generator.stream(PROMPT, raw=True, max_tokens=12)
        next(stream)
        generator.set_adapter(folder / "some")
        list(stream)
        assert stream.completion.tokens == expected["all"]
        assert generator.generate(PROMPT, raw=True, max_tokens=12).tokens == expected["some"]


def test_a_bfloat16_adapter_over_quantised_gpt2_from_the_command_line(tmp_path, vkpte):
    tiny.model("gpt2").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    base = dequantised(in_float32(tiny.model("gpt2")), "int8")
    model = adapted(base, tmp_path / "a", torch.bfloat16, r=2, target_modules=["c_attn", "c_fc"])
    flags = "--quantize", "int8", "--lora-rank", 4, "--cache-precision", "fp32"
    assert vkpte("export", tmp_path, "-o", tmp_path / "m.pte", *flags).status == 0
    flags = "--prompt", PROMPT, "--raw", "--max-tokens", 8, "--json", "--adapter", tmp_path / "a"
    tokens = json.loads(vkpte("generate", tmp_path / "m.pte", *flags).out)["tokens"]
    assert tokens == tiny.greedy(model, IDS, 8) != tiny.greedy(model.unload(), IDS, 8)


def test_the_encoder_runs_again_with_an_adapter(tmp_path):
    export_seq2seq(pairs.text_model("bart"), tiny.tokenizer(), tmp_path / "m.pte", lora_rank=2)
    model = adapted(pairs.text_model("bart"), tmp_path / "a", r=2, target_modules=["k_proj", "fc1"])
    start = torch.tensor([[model.generation_config.decoder_start_token_id]])
    expected = model(input_ids=torch.tensor([IDS]), decoder_input_ids=start).logits[0, 0]
    with Generator(tmp_path / "m.pte") as generator:
        generator.logits(PROMPT)
        generator.set_adapter(tmp_path / "a")
        assert_within([generator.logits(PROMPT)], expected, 1e-4)


@pytest.mark.parametrize(
    ("base", "config", "error", "message"),
    [
        ({}, {"use_dora": True}, UnsupportedError, "use_dora=True"),
        ({}, {"init_lora_weights": "olora"}, UnsupportedError, "init_lora_weights='olora'"),
        ({}, {"modules_to_save": ["norm"]}, UnsupportedError, "modules_to_save"),
        (
            {"initializer_range": 0.2},
            {"target_modules": ["lm_head"]},
            UnsupportedError,
            "own weight",
        ),
        ({}, {"r": 9}, InputError, "q_proj' has rank 9.*--lora-rank 9"),
        ({"hidden_size": 32}, {}, InputError, r"q_proj' has 64 inputs.*\[4, 32\]"),
        ({"num_hidden_layers": 3}, {}, InputError, "layers.2.*has no room there"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_refused_adapter_changes_nothing(folder, base, config, error, message, tmp_path):
    adapted(tiny.model(**base), tmp_path, **CONFIGS["some"] | config)
    with Generator(folder / "m.pte") as generator:
        with pytest.raises(error, match=message):
            generator.set_adapter(tmp_path)
        assert not generator.program.binds


def test_other_folders_and_files(folder, chat, tmp_path):
    peft.get_peft_model(tiny.model(), peft.IA3Config()).save_pretrained(tmp_path / "ia3")
    adapted(tiny.model(), tmp_path / "old", **CONFIGS["some"])
    shutil.move(tmp_path / "old/adapter_model.safetensors", tmp_path / "old/adapter_model.bin")
    with Generator(folder / "m.pte") as generator, Generator(chat) as plain:
        with pytest.raises(UnsupportedError, match="peft_type='IA3'"):
            generator.set_adapter(tmp_path / "ia3")
        with pytest.raises(UnsupportedError, match="has a pickle"):
            generator.set_adapter(tmp_path / "old")
        with pytest.raises(FileError, match="give a PEFT adapter's folder"):
            generator.set_adapter(tmp_path)
        with pytest.raises(InputError, match="export it with --lora-rank"):
            plain.set_adapter(tmp_path / "old")
