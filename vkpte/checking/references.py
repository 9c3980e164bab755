"""For each kind of source: the calls to make of its file, and how eager PyTorch answers them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from runtime_shim.generation.vision import TOWER
from serialization.errors import ExportError
from serialization.extras.generation import ENCODER, METHOD, RUNNER_METHOD
from serialization.extras.metadata import MethodInfo
from serialization.operator_table import Trait, has_trait
from vkpte.causal.seeing import Sight
from vkpte.causal.tower import embeddings_of
from vkpte.checking.sizes import AllowedSizes, affordable_tokens
from vkpte.debugging import tolerances
from vkpte.sources import Source, media
from vkpte.tasks.record import TOWER_METHODS
from vulkan_backend.compat import pytree, sizes
from vulkan_backend.compat.programs import attributes_restored
from vulkan_backend.frontend.interface import is_optional
from vulkan_backend.fx import nodes

_PROMPT, _STEPS = 24, 3
_SCORED = 128
"""The most tokens on which the cost of quantising a language model is measured."""
_NEARLY = 7 / 8
"""A file may stop this far short of a declared bound, as it does if a size must be a multiple."""
_MOST_LOGITS, _MOST_FEEDS = 1 << 23, 32
LOGITS = "forward's logits"
_COARSE = {torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class CheckCall:
    method: str
    inputs: Any
    """A dict by name, or a list."""
    label: str = ""
    """What to call its outputs in a message, if not by their names."""
    may_be_refused: bool = False
    """The file may refuse this call, because we chose its sizes and tracing may rule them out."""


@dataclass(frozen=True)
class Extreme:
    """Calls at the smallest or the largest sizes. They start from the file's initial state."""

    sizes: str
    """The input's sizes, as the verdict prints them."""
    calls: list[CheckCall]
    answers: Callable[[], list[Any]]


Methods = Mapping[str, MethodInfo]
"""What the written file says of its methods."""


@dataclass(frozen=True)
class CheckReference:
    origin: str
    """Where the inputs come from, in words."""
    calls: list[CheckCall]
    answers: Callable[[], list[Any]]
    """Runs the model itself, and gives what it returns for each call."""
    weights: Mapping[str, Any]
    """The model's weights, by the names that they have in the file."""
    precision: str = "fp32"
    """The coarsest precision that the model computes in."""
    is_causal: bool = False
    """Its file computes in float32 whatever the weights' type, and gives logits."""
    breaks_ties: bool = False
    """It sorts, and two right answers may then differ in their indices."""
    extremes: Callable[[Methods], list[Extreme]] = lambda _: []
    """Raises ExportError if the file's sizes fall short of those that were asked for."""


def for_module(source: Source, methods: Mapping[str, Mapping[str, Any]]) -> CheckReference:
    """`methods` gives each method's example inputs."""
    first, *others = source.samples
    omissible = {name for name, example in (source.inputs or {}).items() if is_optional(example)}
    calls = []
    for method, examples in methods.items():
        # A tower takes only its own inputs. Any other method must lack none that is required.
        absent = (first.keys() if method in TOWER_METHODS.values() else omissible) - examples.keys()
        calls.append(CheckCall(method, _without(first, absent)))
        for sample in others:
            is_resized = any(sample[name].shape != first[name].shape for name in sample)
            calls.append(CheckCall(method, _without(sample, absent), may_be_refused=is_resized))
        if omissible - absent:
            calls.append(CheckCall(method, _without(first, omissible | absent)))

    def answer(call: CheckCall) -> Any:
        with attributes_restored(module := source.module(call.method)):
            return module(**call.inputs)

    def extremes(method: str, info: MethodInfo) -> Iterator[Extreme]:
        names = [item.name for item in info.inputs]
        allowed = AllowedSizes(info, [first.get(name) for name in names])

        def call_with(values: list[Any]) -> CheckCall:
            return CheckCall(method, dict(zip(names, values, strict=True)))

        def answers(values: list[Any]) -> list[Any]:
            return [answer(call_with(values))]

        _require_declared_sizes(source.dynamic_shapes or {}, names, allowed, answers)
        for values in allowed.extremes(list(weights.values())):
            yield Extreme(_shape(values), [call_with(values)], partial(answers, values))

    weights = {k: v for method in methods for k, v in _weights(source.module(method)).items()}
    return CheckReference(
        source.origin,
        calls,
        lambda: list(map(answer, calls)),
        weights,
        extremes=lambda written: [each for m in methods for each in extremes(m, written[m])],
    )


def _require_declared_sizes(
    declared: Mapping[str, Mapping[int, Any]],
    names: list[str],
    allowed: AllowedSizes,
    answers: Callable[[list[Any]], object],
) -> None:
    """Tracing lowers a bound without a word if the model takes another branch for larger sizes."""
    for position, name in enumerate(names):
        for axis, dim in (declared.get(name) or {}).items():
            largest = allowed.largest((position, axis))
            if largest is None or largest >= _NEARLY * dim.max:
                continue
            try:
                answers(allowed.with_size((position, axis), largest + 1))
            except MemoryError:
                raise
            except Exception:
                continue  # The bound is the model's own.
            option = "--max-length" if axis else "--max-batch"
            raise ExportError(
                f"the model takes another branch where axis {axis} of '{name}' passes {largest}, "
                f"so the file cannot take up to {dim.max}; give {option} {largest}"
            )


def _shape(values: list[Any]) -> str:
    return str(
        next(list(value.shape) for value in values if torch.is_tensor(value) and value.dim())
    )


def _without(sample: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in sample.items() if name not in names}


def _weights(model: Any, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: t for name, t in (*model.named_parameters(), *model.named_buffers())}


def for_causal(
    model: Any,
    tokenizer: Any,
    chunk: int,
    lengths: range,
    context: int,
    scored: bool = False,
    llm_runner: bool = False,
) -> CheckReference:
    """A prompt and then one token through the cache, and both through `forward`.

    `decode` takes `chunk` tokens at a time, and `forward` takes the `lengths`.
    If its logits are to be `scored`, it gets a longer text.
    In a file for the `llm_runner`, there is only the cached method.
    """
    count = min(_SCORED if scored else _PROMPT, context, lengths[-1])
    vocabulary = model.config.get_text_config().vocab_size
    tokens = tokenizer(media.story())["input_ids"][:count] if tokenizer else []
    origin, ids = "a sample from its tokenizer", torch.tensor([tokens])
    if len(tokens) < 2 or max(tokens) >= vocabulary:
        random = torch.Generator().manual_seed(0)
        origin, ids = "made-up tokens", torch.randint(vocabulary, (1, count), generator=random)
    prompt, step = torch.arange(min(ids.shape[1], _PROMPT)).tensor_split([-1])
    feeds = [*prompt.split(chunk), step]
    labels = [*["the prefill's logits"] * (len(feeds) - 1), "the decode step's logits"]
    calls = [
        CheckCall(RUNNER_METHOD if llm_runner else METHOD, [ids[:, positions], positions], label)
        for positions, label in zip(feeds, labels, strict=True)
    ]
    whole = ids[:, torch.arange(max(ids.shape[1], lengths[0])) % ids.shape[1]]
    if not llm_runner:
        calls.append(CheckCall("forward", [whole, torch.ones_like(whole)], LOGITS))

    def logits_of(tokens: torch.Tensor) -> torch.Tensor:
        with attributes_restored(model):
            logits: torch.Tensor = model(input_ids=tokens, use_cache=False).logits
        return logits

    def answers() -> list[Any]:
        logits = logits_of(whole)
        return [*(logits[:, positions[-1]] for positions in feeds), logits][: len(calls)]

    def text(length: int) -> torch.Tensor:
        return ids[:, torch.arange(length) % ids.shape[1]]

    def at_once(length: int) -> Extreme:
        call = CheckCall("forward", [text(length), torch.ones_like(text(length))], LOGITS)
        return Extreme(f"[1, {length}]", [call], lambda: [logits_of(text(length))])

    def through_cache(length: int) -> Extreme:
        tokens, (prompt, step) = text(length), torch.arange(length).tensor_split([-1])
        feeds = [*prompt.split(chunk), step]
        long = [CheckCall(calls[0].method, [tokens[:, at], at], labels[0]) for at in feeds]

        def answers() -> list[Any]:
            logits = logits_of(tokens)
            return [logits[:, positions[-1]] for positions in feeds]

        return Extreme(f"[1, {length}]", long, answers)

    def extremes(_: Methods) -> list[Extreme]:
        most = min(affordable_tokens(weights.values(), 0.5), 4 * _MOST_LOGITS // vocabulary)
        cached = min(most, context, _MOST_FEEDS * chunk)
        found = [through_cache(cached)] if cached > _PROMPT else []
        longest = min(most, lengths[-1], _MOST_LOGITS // vocabulary)
        if not llm_runner:
            found += [at_once(lengths[0])] if lengths[0] < whole.shape[1] else []
            found += [at_once(longest)] if longest > whole.shape[1] else []
        return found

    weights = _weights(model, "model.")
    return CheckReference(origin, calls, answers, weights, is_causal=True, extremes=extremes)


def with_images(plain: CheckReference, model: Any, sight: Sight, chunk: int) -> CheckReference:
    """Adds a tile through the tower, and a message with images through `decode`.

    Both sides of the second get the same embeddings, so that each half is judged alone.
    """
    *_, tile = sight.embeddings
    pixels = list(map(torch.from_numpy, tile.inputs))
    feeds = [CheckCall(METHOD, call, "the logits after an image") for call in sight.calls(chunk)]
    calls = [CheckCall(TOWER, pixels, "the image's embeddings"), *feeds]

    def answers() -> list[Any]:
        with attributes_restored(model):
            embeddings = embeddings_of(model.get_image_features(**sight.tower.arguments(*pixels)))
            logits = model(**sight.inputs, use_cache=False).logits[:, -1]
        return [*plain.answers(), embeddings, *[None] * (len(feeds) - 1), logits]

    return replace(plain, calls=[*plain.calls, *calls], answers=answers)


def with_decoder(plain: CheckReference, pair: Any) -> CheckReference:
    """Adds an encoder-decoder's sample through `encode`, and a few tokens through `decode`."""
    model, sample = pair.model, pair.reader.sample
    vocabulary = model.get_output_embeddings().out_features
    ids = torch.randint(vocabulary, (1, _STEPS), generator=torch.Generator().manual_seed(0))
    ids[0, 0] = pair.start
    calls = [CheckCall(ENCODER, [sample])]
    for positions in torch.arange(_STEPS).split(1):
        calls.append(CheckCall(METHOD, [ids[:, positions], positions], "the decoder's logits"))

    def answers() -> list[Any]:
        inputs = {model.main_input_name: sample, "decoder_input_ids": ids}
        return [*plain.answers(), None, *model(**inputs, use_cache=False).logits.unbind(1)]

    weights = {**plain.weights, **_weights(model, "model."), **_weights(model, "model.model.")}
    return replace(
        plain, calls=[*plain.calls, *calls], answers=answers, weights=weights, is_causal=True
    )


def for_program(program: ExportedProgram) -> CheckReference:
    origin, inputs = "its example inputs", program.example_inputs
    if inputs is None:
        origin, inputs = "made-up inputs", _made_up(program)
    weights = {**program.state_dict, **program.constants}
    signature = program.graph_signature
    state = [weights[name] for name in (*signature.buffers, *signature.lifted_tensor_constants)]

    flat, structure = pytree.tree_flatten(inputs)

    def answers(values: list[Any]) -> list[Any]:
        args, kwargs = pytree.tree_unflatten(_copy(values), structure)
        with _restoring(state):
            return [_copy(program.module()(*args, **kwargs))]

    def extremes(written: Methods) -> list[Extreme]:
        tensors = [weight for weight in weights.values() if torch.is_tensor(weight)]
        return [
            Extreme(_shape(values), [CheckCall("forward", _copy(values))], partial(answers, values))
            for values in AllowedSizes(written["forward"], flat).extremes(tensors)
        ]

    calls = list(nodes.all_calls(program.graph_module))
    dtypes = {getattr(leaf, "dtype", None) for leaf in nodes.leaves(nodes.example(calls))}
    precisions = [name for dtype, name in _COARSE.items() if dtype in dtypes]
    # Where activations are quantised, the least difference can move one by a whole step.
    precisions += ["int8" for call in calls if ".quantize_" in str(call.target)]
    return CheckReference(
        origin,
        [CheckCall("forward", _copy(flat))],
        partial(answers, flat),
        weights,
        tolerances.coarsest(precisions),
        breaks_ties=any(has_trait(str(call.target), Trait.TIES) for call in calls),
        extremes=extremes,
    )


def _copy(values: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), values)


@contextlib.contextmanager
def _restoring(state: list[torch.Tensor]) -> Iterator[None]:
    """Restore the buffers afterwards, because the file starts from their values at export."""
    saved = _copy(state)
    try:
        yield
    finally:
        for tensor, original in zip(state, saved, strict=True):
            if not torch.equal(tensor, original):
                tensor.copy_(original)


def _made_up(program: ExportedProgram) -> Any:
    """Random inputs at the traced sizes. Integers are 0, the one index that is always in range."""
    random = torch.Generator().manual_seed(0)

    def like(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return example
        shape = [
            size if isinstance(size, int) else sizes.example_value(size) or 2
            for size in example.shape
        ]
        values = torch.randn(shape, generator=random) * example.is_floating_point()
        return values.to(example.dtype)

    placeholders = program.graph.find_nodes(op="placeholder")
    specs = program.graph_signature.input_specs
    flat = [
        like(nodes.example(node))
        for node, spec in zip(placeholders, specs, strict=True)
        if spec.kind == InputKind.USER_INPUT
    ]
    return pytree.tree_unflatten(flat, program.call_spec.in_spec)
