"""`vkpte generate`."""

import dataclasses
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serialization import FileError, InputError
from vkpte import read_image
from vkpte.cli.options import (
    Data,
    Device,
    Exact,
    Json,
    MemoryBudget,
    MemoryLimit,
    Verify,
    parse_limit,
)
from vkpte.output import note, printable, progress, warnings_as_notes

if TYPE_CHECKING:
    from runtime_shim.generation import Completion, Generator

_TIMES = "prefill_seconds", "decode_seconds"


@warnings_as_notes()
def generate(
    file: Annotated[Path, typer.Argument(help="A language model from `vkpte export`.")],
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="Without it, each input line is a turn.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message for the chat.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text; no template.")] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The most tokens in a reply. Default: the model's own, or 256."),
    ] = None,
    temperature: Annotated[
        list[float] | None,
        typer.Option(
            min=0, help="0 is greedy. Default: the model's own. For speech, repeat it to fall back."
        ),
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample from this much of the probability.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Make sampling repeatable.")] = None,
    memory_budget: MemoryBudget = None,
    data: Data = None,
    device: Device = None,
    verify: Verify = True,
    as_json: Json = False,
    stop: Annotated[
        list[str] | None, typer.Option(help="End a reply before this text. Repeatable.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(help="Sample from this many tokens; 0 is all.")
    ] = None,
    min_p: Annotated[
        float | None, typer.Option(help="Leave out tokens below this share of the likeliest.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="Above 1, tokens that have come are less likely.")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="The template's variables, such as tools, as an object."),
    ] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image to read or to talk about. Repeatable.")
    ] = None,
    audio: Annotated[Path | None, typer.Option(help="Speech to write down.")] = None,
    language: Annotated[
        str | None, typer.Option(help="The speech's language. Default: detect it.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="transcribe, or translate to English.")] = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", help="Say when each part of the speech comes.")
    ] = False,
    adapter: Annotated[
        Path | None, typer.Option(help="A PEFT adapter's folder, for a file with --lora-rank.")
    ] = None,
    memory_limit: MemoryLimit = "auto",
    compression_ratio_threshold: Annotated[
        float | None, typer.Option(help="Speech falls back if its text compresses more than this.")
    ] = None,
    logprob_threshold: Annotated[
        float | None, typer.Option(help="Speech falls back below this mean log-probability.")
    ] = None,
    no_speech_threshold: Annotated[
        float | None, typer.Option(help="Leave such speech out if silence is likelier than this.")
    ] = None,
    exact: Exact = False,
    num_beams: Annotated[
        int | None, typer.Option(help="Search with this many beams. Default: the model's own.")
    ] = None,
    draft: Annotated[
        Path | None, typer.Option(help="A small model with the same tokens, which guesses ahead.")
    ] = None,
    schema: Annotated[
        Path | None, typer.Option(help="A file with a JSON schema, which each reply must meet.")
    ] = None,
    drafts: Annotated[bool, typer.Option(help="Guess tokens, and check several at once.")] = True,
) -> None:
    """Generate text from a prompt, an image or speech, or chat."""
    from runtime_shim.generation import Generator
    from runtime_shim.generation.sampling import check_sampling

    others = {"top_k": top_k, "min_p": min_p, "repetition_penalty": repetition_penalty}
    hottest = max(temperature) if temperature else None
    sampling = check_sampling(hottest, top_p, seed, **others, num_beams=num_beams)
    speech = {
        "language": language,
        "task": task,
        "compression_ratio_threshold": compression_ratio_threshold,
        "logprob_threshold": logprob_threshold,
        "no_speech_threshold": no_speech_threshold,
    }
    variables = _variables(chat_template_kwargs)
    wanted = None if schema is None else _read_schema(schema)
    given = _flags(prompt=prompt, image=image or None, audio=audio)
    if audio is not None and len(given) > 1:
        raise InputError(f"give one of {' and '.join(given)}")
    if audio is None:
        if unused := _flags(**speech, timestamps=timestamps):
            raise InputError(f"{unused[0]} needs --audio")
        if len(temperature or ()) > 1:
            raise InputError("a second --temperature needs --audio")
    elif unused := _flags(
        raw=raw, stop=stop or None, chat_template_kwargs=chat_template_kwargs, schema=schema
    ):
        raise InputError(f"{unused[0]} does not apply to --audio")
    if draft and not drafts:
        raise InputError("give one of --draft and --no-drafts")
    loading = {"memory_budget": memory_budget, "memory_limit": parse_limit(memory_limit)}
    loading |= {"device": device, "verify": verify, "exact": exact, "draft": draft or drafts}
    with Generator(file, data=data or (), **loading) as generator:
        generator.set_adapter(adapter)
        _check_kind(generator, given, len(image or ()), raw)
        is_chat = not raw and generator.has_chat_template
        if system is not None and not is_chat:
            raise InputError("--system needs a model with a chat template, and no --raw")
        if not sampling.get("temperature", generator.settings.temperature):
            for name in sorted(sampling.keys() & {"top_p", "top_k", "min_p"}):
                flag = f"--{name.replace('_', '-')}"
                note(f"{flag} has no effect on greedy decoding; give a --temperature above 0")
        with progress(f"Loading {file.name}", in_bytes=True) as advance:
            generator.prepack(advance)
        if audio is not None:
            options = {
                **speech,
                **sampling,
                "temperature": temperature or None,
                "max_tokens": max_tokens,
            }
            _transcribe(generator, audio, timestamps, as_json, options)
            return
        complete = partial(
            generator.generate,
            raw=raw,
            max_tokens=max_tokens,
            stop=stop or (),
            chat_template_kwargs=variables,
            schema=wanted,
            **sampling,
        )
        opening = [] if system is None else [{"role": "system", "content": system}]
        session = _Session(complete, opening if is_chat else None, generator.context, as_json)
        if image and not generator.takes_images:
            from vkpte.picture_prompts import picture_prompt

            session.answer(picture_prompt(generator, image[0]))
            return
        session.images = [read_image(path) for path in image or ()]
        if prompt is None:
            session.converse(generator.max_prompt_characters)
        else:
            session.answer(prompt)


def _flags(**options: Any) -> list[str]:
    """Those that were given."""
    return [
        f"--{n.replace('_', '-')}"
        for n, value in options.items()
        if value is not None and value is not False
    ]


def _check_kind(generator: "Generator", given: list[str], images: int, raw: bool) -> None:
    from vkpte.picture_prompts import OBJECT as IMAGE
    from vkpte.speech.settings import OBJECT as SPEECH

    objects, file = generator.program.objects, generator.origin
    if generator.takes_images and "--audio" not in given:
        if images and raw:
            raise InputError("--image needs the chat template, and --raw leaves that out")
        return
    wanted = "--audio" if SPEECH in objects else "--image" if IMAGE in objects else "--prompt"
    if (given or ["--prompt"]) != [wanted]:
        others = "".join(f", and not {flag}" for flag in given if flag != wanted)
        raise InputError(f"{file} takes {wanted}{others}")
    if images > 1:
        raise InputError(f"{file} reads one --image at a time")


def _transcribe(
    generator: "Generator", audio: Path, timestamps: bool, as_json: bool, options: dict[str, Any]
) -> None:
    from vkpte.speech import Utterance, transcribe

    shown = ""

    def show(segment: Utterance) -> None:
        nonlocal shown
        timed = f"[{segment.start:7.2f} - {segment.end:7.2f}] {segment.text.strip()}\n"
        shown = timed if timestamps else segment.text if shown else segment.text.lstrip()
        _write(shown)

    result = transcribe(
        generator,
        audio,
        timestamps=timestamps or None,
        on_segment=None if as_json else show,
        **options,
    )
    windows = result.windows
    stop = next((window.stop for window in windows if window.stop != "end"), "end")
    steps = sum(len(window.tokens) - 1 for window in windows)
    encoding, decoding = (sum(getattr(window, name) for window in windows) for name in _TIMES)
    rate = steps / decoding if steps else None
    if as_json:
        fields = {k: v for k, v in dataclasses.asdict(result).items() if k != "windows"}
        fields |= dict(zip(_TIMES, (encoding, decoding), strict=True))
        print(json.dumps(fields | {"stop": stop, "decode_tokens_per_second": rate}))
        return
    print(end="" if timestamps else "\n", flush=True)
    if stop != "end":
        note("a window's text reached the limit on its tokens, so some speech may be missing")
    spoken = f"language: {result.language}; " if result.language else ""
    print(
        f"{spoken}encoder: {len(windows)} windows, {encoding:.1f} s; "
        f"text: {len(result.tokens)} tokens, {_shown(rate)}",
        file=sys.stderr,
    )


def _variables(text: str | None) -> dict[str, Any]:
    try:
        variables = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--chat-template-kwargs is not JSON: {error}") from None
    if not isinstance(variables, dict):
        raise InputError('--chat-template-kwargs must be an object, such as {"tools": []}')
    return variables


def _read_schema(path: Path) -> Any:
    try:
        schema = json.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise FileError(f"{path}: cannot read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f'{path} is no schema; give an object, such as {{"type": "array"}}')
    return schema


class _Session:
    """`opening` is how each conversation starts, or None if prompts are continued as they are."""

    def __init__(
        self,
        complete: Callable[..., "Completion"],
        opening: list[dict[str, str]] | None,
        context: int,
        as_json: bool,
    ) -> None:
        self._complete, self._context, self._as_json = complete, context, as_json
        self._opening = opening
        self._turns: list[dict[str, Any]] = []
        self.images: list[Any] = []
        """These come before the text of a conversation's first message."""

    def answer(self, text: Any) -> None:
        content = text
        if self.images and not self._turns:
            content = [{"type": "image", "image": image} for image in self.images]
            content.append({"type": "text", "text": text})
        turns = [*self._turns, {"role": "user", "content": content}]
        prompt = text if self._opening is None else [*self._opening, *turns]
        result = self._complete(prompt, on_text=None if self._as_json else _write)
        self._turns = [*turns, {"role": "assistant", "content": result.text}]
        rates = _rates(result)
        # One line for each reply, so that a chat is JSON Lines.
        print(json.dumps(dataclasses.asdict(result) | rates) if self._as_json else "", flush=True)
        if result.stop == "context":
            note(
                f"the context is full at {self._context} tokens, so the text stops here; "
                "export with a larger --max-context for more"
            )
        if self._as_json:
            return
        if result.stop == "max_tokens":
            note(f"stopped at {len(result.tokens)} tokens; --max-tokens allows more")
        if result.stop == "max_time":
            note("stopped at the max_time of the model's generation settings")
        reading, writing = map(_shown, rates.values())
        print(
            f"prompt: {result.prompt_tokens} tokens, {reading}; "
            f"reply: {len(result.tokens)} tokens, {writing}",
            file=sys.stderr,
        )

    def converse(self, longest: int) -> None:
        on_terminal = sys.stdin.isatty()
        if on_terminal:
            note("/reset starts again, Ctrl-C stops a reply, and Ctrl-D leaves")
        while True:
            if on_terminal:
                print("> ", end="", file=sys.stderr, flush=True)
            try:
                line = sys.stdin.readline(longest + len("\r\n"))
            except UnicodeDecodeError as error:
                raise InputError(f"the input is not {error.encoding} text") from None
            if len(line.rstrip("\r\n")) > longest:
                raise InputError(f"a line of input has over {longest:,} characters; shorten it")
            if not line:
                return
            if line.strip() == "/reset":
                self._turns = []
            elif line.strip():
                try:
                    self.answer(line.rstrip("\r\n"))
                except (InputError, KeyboardInterrupt) as error:
                    if not on_terminal:
                        raise
                    print()
                    note(f"{error}; /reset starts again" if str(error) else "reply dropped")


def _rates(result: "Completion") -> dict[str, Any]:
    fed, steps = result.prompt_tokens - result.cached_tokens, len(result.tokens) - 1
    return {
        "prefill_tokens_per_second": fed / result.prefill_seconds,
        "decode_tokens_per_second": steps / result.decode_seconds if steps else None,
    }


def _shown(rate: float | None) -> str:
    return f"{rate:.1f} tokens/s" if rate else "-"


def _write(piece: str) -> None:
    """A model may write anything, so control characters other than layout are escaped."""
    text = "".join(printable(c) if _is_control(c) else c for c in piece)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _is_control(character: str) -> bool:
    return (character < " " or "\x7f" <= character <= "\x9f") and character not in "\n\t"
