"""Compares a pipeline's answers with those of transformers' pipelines."""

import numpy as np
import transformers


def their_pipeline(task, name, **options):
    """For images. With torchvision it would resize with that, which rounds apart from Pillow."""
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    return transformers.pipeline(task, name, image_processor=processor, **options)


def label_gap(answers, expected):
    """The largest difference in a score. Both sides have the same labels, and the same best."""
    gaps = []
    for answer, theirs in zip(answers, expected, strict=True):
        ours = answer["labels"]
        assert [each["score"] for each in ours] == sorted((e["score"] for e in ours), reverse=True)
        assert ours[0]["label"] == theirs[0]["label"]
        by_name = (
            sorted(side, key=lambda each: (each["label"], each["score"])) for side in (ours, theirs)
        )
        for a, b in zip(*by_name, strict=True):
            assert a["label"] == b["label"]
            gaps.append(abs(a["score"] - b["score"]))
    return _largest(gaps)


def entity_gap(answers, expected):
    """The largest difference in a score. All else must be equal."""
    gaps = []
    for answer, theirs in zip(answers, expected, strict=True):
        for a, b in zip(answer["entities"], theirs, strict=True):
            assert a | {"score": 0} == b | {"score": 0}
            gaps.append(abs(a["score"] - b["score"]))
    return _largest(gaps)


def object_gap(answers, expected):
    """The largest difference in a score. A corner may be cut to the next whole pixel."""
    gaps = []
    for answer, theirs in zip(answers, expected, strict=True):
        ranked = sorted(theirs, key=lambda each: -each["score"])
        assert ranked
        for a, b in zip(answer["objects"], ranked, strict=True):
            assert a["label"] == b["label"] and a["box"].keys() == b["box"].keys()
            assert all(abs(a["box"][side] - b["box"][side]) <= 1 for side in b["box"])
            gaps.append(abs(a["score"] - b["score"]))
    return _largest(gaps)


def embedding_gap(answers, expected):
    ours = np.stack([answer["embedding"] for answer in answers])
    assert ours.shape == expected.shape
    return _largest(np.abs(ours - expected))


def _largest(gaps):
    print(f"largest gap: {np.max(gaps):.1e}")
    return np.max(gaps)
