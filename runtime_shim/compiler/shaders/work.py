"""What a user's shape function tells the runtime."""

from collections.abc import Sequence


class ShaderWork:
    """One run of a user's shader.

    Args:
        shapes: of each result.
        threads: how many to start. The default is one for each element of the first result.
        arguments: the values of the shader's ARGUMENTS. One called `count` is `threads` by default.
    """

    def __init__(
        self, *shapes: Sequence[int], threads: int | None = None, **arguments: float
    ) -> None:
        self.shapes, self.threads, self.arguments = shapes, threads, arguments

    def __repr__(self) -> str:
        return f"ShaderWork{self.shapes}"
