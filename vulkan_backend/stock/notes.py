"""What C++ callers must do themselves, because that runtime reads none of vkpte's metadata."""

from collections.abc import Iterator, Mapping

from serialization.extras.conditions import in_names
from serialization.extras.metadata import MethodInfo


def caller_notes(methods: Mapping[str, MethodInfo]) -> Iterator[str]:
    for method, info in methods.items():
        for item in info.inputs:
            if item.default:
                yield (
                    f"C++ callers must pass '{item.name}' to {method}, for only runtime_shim fills "
                    f"it in; its default is all {item.default.fill:g}"
                )
    for method, info in methods.items():
        names = [item.name for item in info.inputs]
        if texts := [in_names(text, names) for text in info.conditions]:
            yield f"C++ callers of {method} must see to it that {' and '.join(texts)}"
