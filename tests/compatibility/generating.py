"""A release's files for `vkpte generate`, each with its flags and transformers' tokens."""

import contextlib
import tempfile
import types
from pathlib import Path

import soundfile
import torch
from PIL import Image

from runtime_shim.generation import Generator
from tests.compatibility.samples import load_record, save_record
from tests.language import decoders, pairs, sweeps, tiny, vision_models
from tests.language.test_adapters import CONFIGS, adapted
from tests.language.test_responses import CASES
from vkpte.causal import export_causal
from vkpte.debugging.stored_weights import dequantised
from vkpte.seq2seq import export_seq2seq
from vkpte.sources import media
from vulkan_backend.quantise.quantiser import Quantiser

PROMPT, STEPS = "Longer than a window.", 8


def save_conversation(path, earlier, prompt, **options):
    """The cache after the `earlier` prompt. The sample's record gains the call that goes on."""
    options["temperature"] = 0
    with (
        contextlib.chdir(path.parent),
        Generator(path) as generator,
        generator.conversation() as chat,
    ):
        chat.generate(earlier, max_tokens=1, **options)
        chat.save(path.with_suffix(".conversation"))
        request = {"prompt": prompt, "max_tokens": STEPS, **options}
        cached = chat.generate(**request).cached_tokens
    save_record(path, **load_record(path), request=request, cached_tokens=cached)


def write_searching(folder):
    """Beams, a response template, a named chat template, and an adapter on the head."""
    tokenizer, model = tiny.tokenizer(), tiny.model(num_hidden_layers=1, hidden_size=16)
    tokenizer.response_template = CASES["tags"][0]
    tokenizer.chat_template = {"default": tokenizer.chat_template, "bare": "{{ messages }}"}
    model.generation_config.update(num_beams=2, length_penalty=2.0, early_stopping="never")
    options = {"max_context": 32, "forward": False, "lora_rank": 2}
    export_causal(model, tokenizer, folder / "searching.pte", **options)
    tuned = adapted(model, folder / "head", r=2, target_modules=["lm_head", "embed_tokens"])
    (folder / "head" / "README.md").unlink()
    chat = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    flags = "--prompt", "Hi", "--max-tokens", 3, "--adapter", "head"
    save_record(folder / "searching", flags=flags, tokens=tiny.greedy(tuned, ids, 3))


def write_settings(folder):
    """A value for each generation setting that has none by default."""
    tokenizer, model = tiny.tokenizer(), tiny.model(num_hidden_layers=1, hidden_size=16)
    ids = tokenizer.encode(PROMPT)
    plain = tiny.greedy(model, ids, STEPS)
    model.generation_config.update(
        bad_words_ids=[plain[:2]],
        sequence_bias=[[plain[:1], 0.5]],
        exponential_decay_length_penalty=(4, 1.01),
        forced_bos_token_id=5,
        forced_eos_token_id=tiny.END,
        max_new_tokens=STEPS,
        min_new_tokens=3,
        max_time=3600.0,
        stop_strings=["never said"],
        do_sample=True,
        top_h=0.5,
        top_k=1,
    )
    export_causal(model, tokenizer, folder / "settings.pte", max_context=32, forward=False)
    tokens = model.generate(torch.tensor([ids]), tokenizer=tokenizer)[0, len(ids) :].tolist()
    save_record(folder / "settings", flags=["--prompt", PROMPT, "--raw"], tokens=tokens)


def write_seeing(folder):
    """Tiles, two-way attention, and patches."""
    image = {"type": "image", "image": "line.png"}
    for name in "idefics3", "gemma3", "qwen2_5_vl":
        (model, processor), path = vision_models.build(name), folder / f"{name}.pte"
        with tempfile.TemporaryDirectory() as scratch:
            source = vision_models.save(Path(scratch), model.bfloat16(), processor)
            model = type(model).from_pretrained(source, dtype=torch.float32)
            report, said = sweeps.export(source, "-o", path, "--max-context", 256)
            assert report, said
        opened = vision_models.user(image | {"image": Image.open(folder / "line.png")}, "Hi")
        tokens, _ = vision_models.expected_of(model, processor, [opened], STEPS)
        flags = "--image", "line.png", "--prompt", "Hi", "--max-tokens", STEPS
        save_record(path, flags=flags, tokens=tokens)
    earlier, later = ([vision_models.user(image, text)] for text in ("No", "Hi"))
    save_conversation(folder / "qwen2_5_vl.pte", earlier, later)


def write(folder):
    folder.mkdir()
    picture = Image.fromarray(media.image(1, 20, 50))
    picture.save(folder / "line.png")
    write_searching(folder)
    write_settings(folder)
    write_seeing(folder)

    def record(name, tokens, *flags):
        save_record(folder / name, flags=flags, tokens=tokens)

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

    for name in "mixtral", "mamba", "experts":
        save_conversation(folder / f"{name}.pte", PROMPT[:-5], PROMPT, raw=True)

    # The C++ runtime's own cache, and the methods that its runner reads.
    export_causal(
        model, tokenizer, folder / "runner.pte", max_context=64, target="stock", llm_runner=True
    )
    record("runner", tiny.greedy(model, ids, STEPS), *raw)

    model = pairs.text_model("bart")
    export_seq2seq(model, tokenizer, folder / "bart.pte")
    record("bart", greedy(model, input_ids=torch.tensor([ids])), "--prompt", PROMPT, *limit)
    save_conversation(folder / "bart.pte", PROMPT, PROMPT)

    model, processor = pairs.trocr()
    export_seq2seq(model, processor, folder / "trocr.pte")
    tokens = greedy(model, **processor(picture, return_tensors="pt"))
    record("trocr", tokens, "--image", "line.png", *limit)

    model, extractor = pairs.whisper()
    own = {"logprob_threshold": -99.0, "no_speech_threshold": 0.9}
    own |= {"compression_ratio_threshold": 99.0, "language": "de", "task": "translate"}
    vars(model.generation_config).update(own)
    processor = types.SimpleNamespace(tokenizer=tokenizer, feature_extractor=extractor)
    export_seq2seq(model, processor, folder / "whisper.pte")
    soundfile.write(folder / "speech.flac", media.audio(0, 8000, 16000), 16000)
    samples, rate = soundfile.read(folder / "speech.flac")
    features = extractor(samples, sampling_rate=rate, return_tensors="pt")
    tokens = model.generate(**features, **own, temperature=0.0)[0].tolist()
    record("whisper", tokens, "--audio", "speech.flac")
