"""The largest files that are accepted. Each is far above any real model's needs."""

MAX_TABLE_BYTES = 2**31 - 1
"""The size of one flatbuffer. This is the format's own ceiling."""

MAX_VALUES = 2_000_000
"""Values in one method or one delegate."""

MAX_CALLS = 500_000
"""Calls in one delegate, or instructions in one method."""

MAX_NAMED_DATA = 1_000_000
"""Keys, or segments, in one file."""

MAX_METHODS = 4096
MAX_RANK = 16
MAX_TENSOR_BYTES = 2**40
MAX_LIST_DEPTH = 4
"""Lists of lists in a delegate."""

MAX_METADATA_BYTES = 64 * 2**20

MAX_CONDITION_LENGTH = 16384
"""Characters in one condition on a method's sizes."""

MAX_INSTRUCTIONS_PER_RUN = 1_000_000
"""Stops a method whose jumps never end."""

MAX_DISPATCHES = 1_000_000
"""Shader launches in one run of a delegate. A large call takes several."""
