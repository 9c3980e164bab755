"""`vkpte compile` and the C player, as a user meets them."""

import ctypes
import re
import sys

import numpy as np
import pytest
import torch
from torch import nn

from runtime_shim.ahead_of_time import compile_model
from runtime_shim.generation import Generator
from runtime_shim.generation.decoder import Decoder
from runtime_shim.native import FOLDER
from runtime_shim.player.device import list_devices
from serialization import InputError, UnsupportedError
from serialization.plan.expressions import FUNCTIONS
from tests.comparing import assert_within
from tests.compatibility.samples import RELEASES, load_calls
from tests.harness import Function, flip_a_bit, load
from tests.language import tiny
from tests.native.building import assert_same_bytes, call
from vkpte.causal import export_causal
from vulkan_backend import export

Dim = torch.export.Dim


def compiled(folder, model, inputs, profiles=(), **options):
    export(model.eval(), inputs, folder / "m.pte", **options)
    compile_model(folder / "m.pte", folder / "m.plan", profiles=profiles)
    return folder / "m.pte", folder / "m.plan"


def assert_as_python(play, files, *inputs):
    with load(files[0], "profile=baseline") as program:
        expected = program.run(*inputs)
    assert_same_bytes(play(*files, inputs, outputs=len(expected)), expected)


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell, self.head = nn.Embedding(50, 8), nn.GRU(8, 8), nn.Linear(8, 20)

    def forward(self, ids, weights):
        hidden = self.cell(self.words(ids.T))[0] * weights.T[..., None]
        return self.head(hidden).softmax(-1), hidden.sum(0) / ids.shape[1]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    axes = {0: Dim("batch", min=1, max=4), 1: Dim("length", min=1, max=300)}
    inputs = torch.ones(2, 5, dtype=torch.int64), torch.ones(2, 5)
    return compiled(
        tmp_path_factory.mktemp("tagger"), Tagger(), inputs, dynamic_shapes=(axes, axes)
    )


def tagger_inputs(*shape):
    return np.arange(np.prod(shape)).reshape(shape) % 50, floats(*shape)


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (2, 77), (4, 300)], ids=str)
def test_any_size_that_the_file_allows(tagger, play, shape):
    assert_as_python(play, tagger, *tagger_inputs(*shape))


def test_an_array_that_numpy_saved_transposed(tagger, play):
    ids, weights = tagger_inputs(3, 7)
    assert_as_python(play, tagger, np.asfortranarray(ids), np.asfortranarray(weights))


IDS, WEIGHTS = tagger_inputs(2, 5)
BAD_CALLS = {
    r"'ids' must be int64\[0..4, 0..300\], not int64\[5, 5\]": tagger_inputs(5, 5),
    r"'weights' must be float32.*not float64": (IDS, WEIGHTS.astype(float)),
    r"got 1 inputs; it takes 'ids', 'weights'": (IDS,),
    r"traced only for .*weights.shape\[1\] == ids.shape\[1\]": (IDS, WEIGHTS[:, :4]),
    r"layer 'words'.*index 5\d is out of range for an axis of size 50": (IDS + 50, WEIGHTS),
    r"'ids' has an integer that does not fit": (IDS + 2**40, WEIGHTS),
    r"input0.npy: its dtype is not": (IDS.astype(">i8"), WEIGHTS),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_inputs(tagger, play, message):
    assert re.search(message, play.error(*tagger, BAD_CALLS[message]))
    assert not list(play.folder.glob("output*"))


def test_bad_files_and_options(tagger, play, tmp_path):
    (model, plan), inputs = tagger, (IDS, WEIGHTS)
    other, _ = compiled(tmp_path, nn.Linear(3, 3), (torch.ones(1, 3),))
    assert "compiled for another model" in play.error(other, plan, inputs)
    assert "is not a plan" in play.error(plan, model, inputs)
    assert "is not a .pte" in play.error(plan, plan, inputs)
    assert "No such file" in play.error(tmp_path / "gone.pte", plan, inputs)
    assert "no method 'x'; it has 'forward'" in play.error(*tagger, inputs, "--method", "x")
    assert "profile 'mali'" in play.error(*tagger, inputs, "--profile", "mali")
    assert "matches 'no such'" in play.error(*tagger, inputs, "--device", "no such")
    content = bytearray(plan.read_bytes())
    content[8] += 1
    (later := tmp_path / "later.plan").write_bytes(content)
    assert "has version 2" in play.error(model, later, inputs)


def test_opening_reads_no_weight_and_running_checks_each(tagger, play, tmp_path):
    (model := tmp_path / "m.pte").write_bytes(tagger[0].read_bytes())
    flip_a_bit(model, "head.weight")
    assert "forward" in play.attempt(model, tagger[1], [], "--list").stdout
    assert re.search("'head.weight'.* SHA256", play.error(model, tagger[1], (IDS, WEIGHTS)))


def test_weights_in_files_of_their_own(play, tmp_path):
    model, x = nn.Sequential(nn.Linear(300, 500), nn.Linear(500, 7)), floats(2, 300)
    options = {"weights": tmp_path / "w.ptd", "shard_bytes": 100_000}
    files = compiled(tmp_path, model, (torch.tensor(x),), **options)
    assert_as_python(play, files, x)
    expected, moved = play(*files, [x]), tmp_path / "elsewhere"
    moved.mkdir()
    shards = [shard.rename(moved / shard.name) for shard in list(tmp_path.glob("*.ptd"))]
    assert ".ptd, or" in play.error(*files, [x])
    assert_same_bytes(
        play(*files, [x], *(w for path in shards for w in ("--data", path))), expected
    )


@pytest.mark.parametrize(
    "options", [{"quantize": "int4"}, {"quantize": "int8"}, {"precision": "fp16"}], ids=str
)
def test_narrow_weights(play, tmp_path, options):
    model, x = nn.Sequential(nn.Linear(256, 1000), nn.Linear(1000, 24)), floats(3, 256)
    assert_as_python(play, compiled(tmp_path, model, (torch.tensor(x),), **options), x)


def test_one_row_is_summed_in_the_same_order_whatever_the_devices_subgroups(play, tmp_path):
    x = floats(1, 384)
    assert_as_python(play, compiled(tmp_path, nn.Linear(384, 4000), (torch.tensor(x),)), x)


def test_halves_are_converted_as_numpy_does(play, tmp_path):
    exact = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    exact = exact[np.isfinite(exact)]
    ties = (exact[:-1].astype(np.float32) + exact[1:]) / 2
    x = np.concatenate([exact, ties, np.nextafter(ties, 0), [1e-30]], dtype=np.float32)
    model = Function(lambda x: x.flip(0))
    files = compiled(tmp_path, model, (torch.ones(len(x)),), precision="fp16")
    assert_as_python(play, files, x)


def test_generating_past_the_caches_first_size(play, tmp_path, monkeypatch):
    model = tiny.model(num_hidden_layers=1, max_position_embeddings=300)
    files = tmp_path / "m.pte", tmp_path / "m.plan"
    export_causal(model, tiny.tokenizer(), files[0], forward=False)
    compile_model(*files, profiles=[])
    prompt = np.random.default_rng(0).integers(256, size=(1, 250))
    monkeypatch.setenv("VKPTE_FORCE", "profile=baseline")
    with Generator(files[0]) as generator:
        decoder = Decoder(generator.program, "test")
        expected = [int(decoder.feed(prompt[0].tolist()).argmax())]
        expected += (int(decoder.feed(expected[-1:]).argmax()) for _ in range(19))
    (tokens,) = play(*files, [prompt], "--generate", "20", "--force", "staging")
    assert tokens.tolist() == expected
    assert "out of range" in play.error(*files, [prompt], "--generate", "60")


@pytest.mark.skipif(list_devices()[0].kind != "software", reason="a GPU has its own profile")
def test_a_device_that_lacks_a_profiles_needs_gets_its_next_plans(play, tmp_path):
    x = floats(1, 256)
    files = compiled(tmp_path, nn.Linear(256, 64), (torch.tensor(x),), ["adreno", "nvidia"])
    assert "profile baseline" in play.attempt(*files, [], "--list").stdout
    assert "profile 'nvidia'" in play.error(*files, [x], "--profile", "nvidia")
    with load(files[0]) as program:
        assert_within(play(*files, [x], "--profile", "adreno"), program.run(x), 1e-5)


def test_the_pipeline_cache_is_saved_and_survives_damage(tagger, play, tmp_path):
    arguments = *tagger, (IDS, WEIGHTS), "--cache", (cache := tmp_path / "cache")
    expected, saved = play(*arguments), cache.read_bytes()
    cache.write_bytes(saved[:-1] + bytes([saved[-1] ^ 1]))
    assert_same_bytes(play(*arguments), expected)
    assert cache.read_bytes() == saved


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, index):
        return self.total.add_(1)[index] * 1


APP = r"""
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include "vkpte.h"
static vkpte_program *program;
static void run(int64_t index) {
    const vkpte_tensor *outputs;
    vkpte_tensor input = {VKPTE_INT64, 1, {1}, &index};
    int status = vkpte_run(program, "forward", &input, 1, &outputs);
    if (status) printf("status%d ", status); else printf("%g ", *(const float *)outputs->data);
}
int main(int count, char **words) {
    int bundle = open(words[1], O_RDONLY);
    uint64_t size = atoi(words[2]);
    vkpte_options options = {.model = {.descriptor = bundle, .offset = 7, .size = size},
                             .plan = {.descriptor = bundle, .offset = 7 + size}};
    if (count != 3 || vkpte_open(&options, &program)) return puts(vkpte_error(program));
    close(bundle);
    if (vkpte_warm_up(program, "forward", NULL, 0)) return puts(vkpte_error(program));
    run(0), run(1), run(9), run(0), vkpte_reset(program), run(2);
    vkpte_close(program);
}
"""


def test_an_app_with_assets_state_and_a_failed_run(released, tmp_path):
    model, plan = compiled(tmp_path, Counter(), (torch.tensor([1]),))
    (bundle := tmp_path / "bundle").write_bytes(bytes(7) + model.read_bytes() + plan.read_bytes())
    (source := tmp_path / "app.c").write_text(APP)
    call("cc", source, f"-I{FOLDER}/include", released / "libvkpte.so", "-o", tmp_path / "app")
    said = call(tmp_path / "app", bundle, str(model.stat().st_size), LD_LIBRARY_PATH=str(released))
    assert said.split() == ["2", "3", "status1", "status5", "2"]


def test_the_library_needs_only_libc_and_has_no_global_state(released):
    library = released / "libvkpte.so"
    needed = re.findall(r"NEEDED.*\[(\w+)", call("readelf", "--dynamic", library))
    assert set(needed) <= {"libc", "libdl"}
    symbols = [line.split()[-2:] for line in call("nm", library).splitlines()]
    assert all(name.startswith("vkpte_") for kind, name in symbols if kind == "T")
    assert not [
        name for kind, name in symbols if kind in "bB" and not re.match("_|completed", name)
    ]
    assert ctypes.CDLL(library).vkpte_method_at(None, 0) == 0


def test_the_player_numbers_its_functions_as_python_does():
    listed = re.search(r"enum Function \{(.*?)\}", (FOLDER / "src/plan.c").read_text(), re.S)[1]
    names = [name.removesuffix("imum") for name in re.findall(r"\w+", listed.lower())]
    assert names == list(FUNCTIONS)


def test_what_cannot_be_compiled_is_refused_with_its_layer(tmp_path):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.attend = Function(lambda x: nn.functional.scaled_dot_product_attention(x, x, x))

        def forward(self, x):
            return self.attend(x)

    head = ({3: Dim("head", min=2, max=128)},)
    with pytest.raises(UnsupportedError, match=r"layer 'attend'.*each value of x.shape\[3\]"):
        compiled(tmp_path, Attention(), (torch.ones(1, 1, 4, 8),), dynamic_shapes=head)
    sides = ({0: Dim("rows", max=9000), 1: Dim("columns", max=9000)},)
    with pytest.raises(UnsupportedError, match="combinations of sizes"):
        compiled(tmp_path, nn.ReLU(), (torch.ones(4, 8),), dynamic_shapes=sides)
    with pytest.raises(InputError, match="no profile 'arm'"):
        compile_model(tmp_path / "m.pte", tmp_path / "m.plan", profiles=["arm"])
    assert not (tmp_path / "m.plan").exists()


def test_the_command_needs_neither_a_device_nor_torch(tagger, tmp_path):
    code = "import sys; sys.modules['torch'] = None; import vkpte.cli; vkpte.cli.run_app()"
    command = "compile", tagger[0], "-o", tmp_path / "m.plan", "--profile", "baseline"
    call(sys.executable, "-c", code, *command, VK_ICD_FILENAMES="none", VK_DRIVER_FILES="none")
    assert (tmp_path / "m.plan").read_bytes() == tagger[1].read_bytes()


@pytest.mark.parametrize(
    "plan", sorted(RELEASES.parent.rglob("*.plan")), ids=lambda p: f"{p.parent.name}/{p.stem}"
)
def test_a_stored_plan_still_runs(play, plan):
    for stored in load_calls(plan):
        found = play(plan.with_suffix(".pte"), plan, stored.inputs, outputs=len(stored.outputs))
        assert_within(found, stored.outputs, 1e-5)


def test_each_side_of_a_branch_on_a_size_is_played(play, tmp_path):
    model = Function(lambda x: x.cumsum(0) if x.shape[0] % 3 else x[1:] * 2)
    axes = ({0: Dim("n", min=2, max=12)},)
    files = compiled(tmp_path, model, (torch.ones(4),), dynamic_shapes=(axes,))
    for length in 2, 6, 11, 12:
        assert_as_python(play, files, floats(length))
