"""A release's files for `vkpte generate`, each with its flags and transformers' tokens."""

import json
import types

import soundfile
import torch
from PIL import Image

from tests.language import decoders, pairs, tiny
from tests.language.test_adapters import CONFIGS, adapted
from tests.language.test_responses import CASES
from vkpte.causal import export_causal
from vkpte.debugging.stored_weights import dequantised
from vkpte.seq2seq import export_seq2seq
from vkpte.sources import media
from vulkan_backend.quantise.quantiser import Quantiser

PROMPT, STEPS = "Longer than a window.", 8


def write_searching(folder):
    """A file that asks for beams and has a response template, with an adapter on its head."""
    tokenizer, model = tiny.tokenizer(), tiny.model(num_hidden_layers=1, hidden_size=16)
    tokenizer.response_template = CASES["tags"][0]
    model.generation_config.update(num_beams=2, length_penalty=2.0, early_stopping="never")
    options = {"max_context": 32, "forward": False, "lora_rank": 2}
    export_causal(model, tokenizer, folder / "searching.pte", **options)
    tuned = adapted(model, folder / "head", r=2, target_modules=["lm_head", "embed_tokens"])
    (folder / "head" / "README.md").unlink()
    chat = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    flags = "--prompt", "Hi", "--max-tokens", 3, "--adapter", "head"
    record = {"flags": flags, "tokens": tiny.greedy(tuned, ids, 3)}
    (folder / "searching.json").write_text(json.dumps(record) + "\n")


def write(folder):
    folder.mkdir()
    write_searching(folder)

    def record(name, tokens, *flags):
        (folder / f"{name}.json").write_text(json.dumps({"flags": flags, "tokens": tokens}) + "\n")

    def greedy(model, **inputs):
        return model.generate(**inputs, max_new_tokens=STEPS, do_sample=False)[0, 1:].tolist()

    tokenizer = tiny.tokenizer()
    ids, limit = tokenizer.encode(PROMPT), ("--max-tokens", STEPS)
    raw = "--prompt", PROMPT, "--raw", *limit
    sizes = {"vocab_size": tiny.VOCABULARY, "eos_token_id": tiny.END, "num_hidden_layers": 1}
    # Experts and a ring; then recurrent state.
    for name, changes in ("mixtral", {"sliding_window": 12}), ("mamba", {}):
        model = decoders.model_of(name, **sizes, **changes).bfloat16()
        export_causal(model, tokenizer, folder / f"{name}.pte", max_context=192, forward=False)
        record(name, tiny.greedy(model.float(), ids, STEPS), *raw)

    # Quantised experts, a 16-bit cache that grows, and room for an adapter.
    options = {"max_context": 512, "forward": False, "quantize": "int4"}
    model = decoders.model_of("mixtral", **sizes, max_position_embeddings=512)
    export_causal(model, tokenizer, folder / "experts.pte", **options)
    for weight in model.parameters():
        if weight.ndim == 3:
            weight.data = torch.stack([Quantiser("int4").dequantised(each) for each in weight])
    record("experts", tiny.greedy(dequantised(model, "int4"), ids, STEPS), *raw)
    model = tiny.model(
        num_hidden_layers=1, hidden_size=32, intermediate_size=32, max_position_embeddings=512
    )
    export_causal(model, tokenizer, folder / "room.pte", lora_rank=4, **options)
    tuned = adapted(dequantised(model, "int4"), folder / "adapter", **CONFIGS["some"])
    (folder / "adapter" / "README.md").unlink()
    record("room", tiny.greedy(tuned, ids, STEPS), *raw, "--adapter", "adapter")

    # The C++ runtime's own cache, and the methods that its runner reads.
    export_causal(
        model, tokenizer, folder / "runner.pte", max_context=64, target="stock", llm_runner=True
    )
    record("runner", tiny.greedy(model, ids, STEPS), *raw)

    model = pairs.text_model("bart")
    export_seq2seq(model, tokenizer, folder / "bart.pte")
    record("bart", greedy(model, input_ids=torch.tensor([ids])), "--prompt", PROMPT, *limit)

    (model, processor), picture = pairs.trocr(), Image.fromarray(media.image(1, 20, 50))
    export_seq2seq(model, processor, folder / "trocr.pte")
    picture.save(folder / "line.png")
    tokens = greedy(model, **processor(picture, return_tensors="pt"))
    record("trocr", tokens, "--image", "line.png", *limit)

    model, extractor = pairs.whisper()
    processor = types.SimpleNamespace(tokenizer=tokenizer, feature_extractor=extractor)
    export_seq2seq(model, processor, folder / "whisper.pte")
    soundfile.write(folder / "speech.flac", media.audio(0, 8000, 16000), 16000)
    samples, rate = soundfile.read(folder / "speech.flac")
    features = extractor(samples, sampling_rate=rate, return_tensors="pt")
    record("whisper", model.generate(**features)[0].tolist(), "--audio", "speech.flac")
