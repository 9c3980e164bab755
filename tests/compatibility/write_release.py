"""Record a release's files and API: `python -m tests.compatibility.write_release NAME`.

Run it when export writes something new or the API grows. Earlier folders are never written again.
"""

import sys

import torch
from executorch import exir
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import vulkan_backend
from runtime_shim.ahead_of_time import compile_model
from serialization.inline_layout import write_inline
from serialization.model import Model
from tests.comparing import as_numpy
from tests.compatibility import answering, api, generating, manuals, own_calls
from tests.compatibility.samples import RELEASES, Call, save_calls, save_record
from tests.export import checks
from tests.language import tiny
from vkpte.causal import export_causal
from vkpte.debugging.stored_weights import dequantised


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True)

    def forward(self, ids):
        hidden = self.layer(self.embedding(ids), src_key_padding_mask=ids == 0)
        return hidden.mean(1), hidden.argmax(-1)


class PartlyOnCpu(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 6)
        self.register_buffer("other", torch.linspace(1, 2, 6))

    def forward(self, x):
        return torch.special.zeta(self.linear(x).abs() + 2, self.other).log()


class Warp(nn.Module):
    def forward(self, x):
        moved = nn.functional.grid_sample(
            x, x[..., :3].erfc().copysign(x[..., 1:]), align_corners=True
        )
        return moved[0, x[0, :, 0, 0, 0].argmax()]


class Add(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.register_buffer("total", total)

    def forward(self, x):
        return self.total.add_(x) * 2


class Read(Add):
    def forward(self, x):
        return self.total - x


class Masked(nn.Module):
    def forward(self, x, mask):
        return (x * mask).unflatten(1, (-1, 2)).amax(-1)


class Window(nn.Module):
    """Attention with a range of keys, a bias, capped scores and a sink."""

    def forward(self, x):
        seen = torch.ones(7, 7, dtype=torch.bool).tril().triu(-2)
        scores = 2 * torch.tanh(x @ x.mT / 2) + x[:, :, None, :, 0]
        scores = torch.cat([scores.masked_fill(~seen, -torch.inf), x[..., :1]], -1)
        return scores.softmax(-1)[..., :-1] @ x


def record(path, steps):
    """`steps` are (method, eager model, inputs), run in order."""
    calls = [
        Call(method, [*map(as_numpy, inputs)], [*map(as_numpy, tree_leaves(model(*inputs)))])
        for method, model, inputs in steps
    ]
    save_calls(path, calls)


def write_partitioned(path):
    """Its metadata and its conditions on sizes are remarks in the delegate."""
    pairs = {1: 2 * Dim("pairs", min=1, max=8)}
    model = checks.Model(lambda m, x: m.layer(x.unflatten(1, (-1, 2))), layer=nn.Linear(2, 3))
    program = torch.export.export(model, (torch.randn(1, 6),), dynamic_shapes={"inputs": (pairs,)})
    edge = exir.to_edge_transform_and_lower(
        program, partitioner=[vulkan_backend.VulkanPartitioner()]
    )
    path.write_bytes(edge.to_executorch().buffer)
    record(path, [("forward", model, (torch.randn(1, 4),))])


def write(folder):
    torch.manual_seed(0)

    def sample(name, model, *inputs, reference=None, **options):
        model.eval()
        vulkan_backend.export(model, inputs[:1], folder / f"{name}.pte", **options)
        record(folder / name, [("forward", reference or model, (x,)) for x in inputs])

    vision = nn.Sequential(
        *(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 6, 3, groups=6), nn.Flatten(), nn.Linear(24, 5), nn.Softmax(-1)),
    )
    pixels = torch.randn(1, 3, 8, 8)
    sample("vision", vision, pixels, objects={"labels": b"cat dog"})
    sample("vision-fp16", vision, pixels, precision="fp16")
    sample("vision-stock", vision, pixels, target="stock")
    with Model(folder / "vision.pte") as model, open(folder / "inline.pte", "wb") as file:
        write_inline(file, model)
    record(folder / "inline", [("forward", vision, (pixels,))])

    ids = torch.tensor([[3, 1, 11, 0], [2, 0, 0, 0]]), torch.tensor([[5, 6], [7, 0]])
    shapes = ({1: Dim("length", min=2, max=9)},)
    sample("encoder", Encoder(), *ids, dynamic_shapes=shapes, weights=folder / "encoder.ptd")
    sample("warp", Warp(), torch.randn(1, 2, 3, 2, 4))
    sample("window", Window(), torch.randn(1, 2, 7, 4))
    sample("cpu", PartlyOnCpu(), torch.randn(2, 5))
    sample("cpu-apart", PartlyOnCpu(), torch.randn(2, 5), weights=folder / "cpu-apart.ptd")
    for kind in ("int8", "int4"):
        model = nn.Sequential(nn.Embedding(12, 32), nn.Linear(32, 9))
        sample(kind, model, ids[0], reference=dequantised(model, kind), quantize=kind)

    own_calls.write(sample)
    write_partitioned(folder / "partitioned.pte")

    compile_model(folder / "encoder.pte", folder / "encoder.plan", profiles=["adreno"])
    compile_model(folder / "variants.pte", folder / "variants.plan", profiles=[])
    compile_model(folder / "vision.pte", folder / "embedded.pte", profiles=[], embed=True)
    record(folder / "embedded", [("forward", vision, (pixels,))])

    # Conditions on sizes, and an input that the recorded call omits.
    x, pairs = torch.randn(1, 6), {1: 2 * Dim("pairs", min=1, max=8)}
    examples = x, vulkan_backend.optional(torch.ones(1, 6), 1)
    vulkan_backend.export(Masked(), examples, folder / "masked.pte", dynamic_shapes=(pairs, pairs))
    record(folder / "masked", [("forward", lambda x: Masked()(x, 1), (x[:, :2],))])

    total, x = torch.arange(3.0), (torch.randn(3),)
    methods = {"add": Add(total), "read": Read(total)}
    vulkan_backend.export(methods, dict.fromkeys(methods, x), folder / "state.pte")
    record(folder / "state", [(name, methods[name], x) for name in ("add", "add", "read")])

    model, tokenizer = tiny.model(hidden_size=32, intermediate_size=32), tiny.tokenizer()
    export_causal(model, tokenizer, folder / "chat.pte", max_context=32, quantize="int4")
    prompt = torch.tensor([tokenizer.encode("Why?")])
    reference = dequantised(model, "int4")
    steps = [
        ("forward", lambda *given: reference(*given).logits, (prompt, torch.ones_like(prompt)))
    ]
    record(folder / "chat", steps)
    reply = tiny.greedy(reference, prompt[0].tolist(), 8)
    save_record(folder / "chat", prompt="Why?", tokens=reply)


if __name__ == "__main__":
    (name,) = sys.argv[1:]
    (RELEASES / name).mkdir(parents=True)
    with torch.no_grad():
        write(RELEASES / name)
        generating.write(RELEASES / name / "generating")
    answering.write(RELEASES / name / "answering")
    (RELEASES / name / "api.json").write_text(api.as_json())
    manuals.store(name, {page.stem: page.read_text() for page in manuals.PAGES})
