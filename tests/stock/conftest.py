import functools

import pytest


@pytest.fixture(autouse=True, scope="session")
def _build_patterns_once():
    """The stock exporter traces its fusion patterns again for every partition, taking seconds."""
    from executorch.backends.vulkan.patterns.pattern_registry import fusable_patterns

    for entry in fusable_patterns.values():
        if entry.get_graphs_fn:
            entry.get_graphs_fn = functools.cache(entry.get_graphs_fn)
