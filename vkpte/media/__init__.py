"""Images and audio, from the files that people have to the arrays that models take."""

import runtime_shim.shadowing  # noqa: F401 - must run before anything imports `serialization`.
