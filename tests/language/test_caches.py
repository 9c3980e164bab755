"""A key-value cache grows with the text, and may be float16."""

import numpy as np
import pytest
import torch

from runtime_shim.generation.decoder import Decoder
from runtime_shim.player.state import DeviceState
from serialization import InputError
from tests import harness
from tests.comparing import assert_within
from tests.language import decoders, tiny
from vkpte.causal import export_causal
from vulkan_backend import export

CONTEXT = 700
IDS = np.random.default_rng(0).integers(decoders.VOCABULARY, size=CONTEXT).tolist()


def exported(model, folder, **options):
    return export_causal(
        model, None, folder / "m.pte", max_context=CONTEXT, forward=False, **options
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = tiny.model(max_position_embeddings=CONTEXT, num_hidden_layers=1)
    path = exported(model, tmp_path_factory.mktemp("llama")).path
    return path, model(torch.tensor([IDS])).logits[0]


def slots_while_decoding(program, expected, slot_bytes, tolerance=1e-4):
    decoder, fed, slots = Decoder(program, "test"), 0, []
    for end in 255, 256, 257, 520, CONTEXT:
        assert_within([decoder.feed(IDS[fed:end])], expected[end - 1], tolerance)
        fed = end
        slots.append(program.stats.state_bytes // slot_bytes)
    return slots


@pytest.mark.parametrize("device", ["native", "discrete"])
def test_it_doubles_up_to_the_context(llama, device):
    with harness.load(llama[0], harness.DEVICES[device]) as program:
        assert slots_while_decoding(program, llama[1], 256) == [256, 256, 512, 700, 700]


def test_attention_that_the_model_spells_out_grows_too(tmp_path):
    model = decoders.model_of("gemma2", max_position_embeddings=CONTEXT, sliding_window=600)
    with harness.load(exported(model, tmp_path).path) as program:
        expected = model(torch.tensor([IDS])).logits[0]
        assert slots_while_decoding(program, expected, 512) == [256, 256, 512, 700, 700]


def test_an_interrupted_growth_is_finished_by_the_next_run(llama, monkeypatch):
    hold, calls = DeviceState.hold, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        hold(*arguments)

    with harness.load(llama[0]) as program:
        decoder = Decoder(program, "test")
        decoder.feed(IDS[:250])
        monkeypatch.setattr(DeviceState, "hold", interrupted)
        with pytest.raises(KeyboardInterrupt):
            decoder.feed(IDS[250:260])
        assert_within([decoder.feed(IDS[250:251])], llama[1][250], 1e-4)


def test_a_position_past_the_context_is_judged_by_the_whole_cache(llama):
    with harness.load(llama[0]) as program, pytest.raises(InputError, match=r"700 .* size 700"):
        program.run([[1]], [CONTEXT], method="decode")


class Attends(torch.nn.Module):
    def __init__(self, also_sums):
        super().__init__()
        self.also_sums = also_sums
        self.register_buffer("keys", torch.randn(1, 2, 600, 8))
        self.register_buffer("values", torch.randn(1, 2, 600, 8))

    def forward(self, x, at):
        self.keys[:, :, at], self.values[:, :, at] = x, -x
        mask = torch.arange(600) <= at[:, None]
        y = torch.nn.functional.scaled_dot_product_attention(x, self.keys, self.values, mask)
        return y + self.keys.mean() if self.also_sums else y


@pytest.mark.parametrize(("also_sums", "first"), [(False, 256), (True, 600)])
def test_initial_values_other_readers_and_negative_positions(also_sums, first, tmp_path):
    model, x = Attends(also_sums).eval(), torch.randn(1, 2, 1, 8)
    path = export(model, (x, torch.tensor([0])), tmp_path / "m.pte").path
    with harness.load(path) as program:
        for at, slots in (9, first), (300, max(first, 512)), (-1, 600), (599, 600):
            got, expected = program.run(x, [at]), model(x, torch.tensor([at]))
            if at >= 0:  # The other sees no key.
                assert_within(got, expected, 1e-5)
            assert program.stats.state_bytes == slots * 128


@pytest.mark.parametrize(
    ("options", "slot_bytes"),
    [
        ({"cache_precision": "fp16"}, 128),
        ({"quantize": "int8"}, 128),
        ({"precision": "fp16", "cache_precision": "fp32"}, 256),
    ],
)
def test_its_precision(llama, options, slot_bytes, tmp_path):
    model = tiny.model(max_position_embeddings=CONTEXT, num_hidden_layers=1)
    tolerance = 2e-3 if len(options) == 1 and "quantize" not in options else 6e-2
    with harness.load(exported(model, tmp_path, **options).path) as program:
        assert slots_while_decoding(program, llama[1], slot_bytes, tolerance)[-1] == CONTEXT


def test_a_key_past_float16_is_an_error(tmp_path):
    model, x = Attends(False).eval(), torch.randn(1, 2, 1, 8)
    path = export(model, (x, torch.tensor([0])), tmp_path / "m.pte", cache_precision="fp16").path
    with harness.load(path) as program, pytest.raises(InputError, match="cache_precision='fp32'"):
        program.run(x * 1e6, [0])


def test_a_failed_prompt_leaves_nothing_behind_whether_it_appends_or_overwrites(tmp_path):
    model, x = Attends(False).eval(), torch.randn(1, 2, 2, 8)
    path = export(model, (x, torch.tensor([0, 1])), tmp_path / "m.pte").path
    with harness.load(path) as program:
        program.run(x, [0, 1])
        model(x, torch.tensor([0, 1]))
        for first, later in (5, [7, 8]), (1, [9, 10]):
            with pytest.raises(InputError, match="600"):
                program.run(x * 9, [first, 600])
            assert_within(program.run(x, later), model(x, torch.tensor(later)), 1e-5)
