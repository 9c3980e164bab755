import dataclasses
import re
from pathlib import Path

from runtime_shim.generation.vision import VISION, Vision
from serialization import ByteRange
from serialization.extras.conversation import read_conversation
from serialization.extras.generation import SETTINGS, Settings
from serialization.model import Model
from serialization.operator_table import OPERATORS
from tests.damage import campaign
from vkpte.speech import settings as speech
from vkpte.tasks.record import TASK, TaskRecord

ROOT = Path(__file__).parents[2]


def test_damaged_files_are_refused_or_harmless():
    counts, findings = campaign.run(range(500))
    assert not findings, "\n".join(findings)
    assert all(counts[outcome] for outcome in campaign.GOOD)


def test_the_samples_hold_every_operator_of_vkptes_own():
    found = set()
    for path in (path for path in campaign.samples() if path.suffix == ".pte"):
        with Model(path) as model:
            found |= {call.name for item in model.graphs.values() for call in item.graph.chain}
    source = "".join(path.read_text() for path in ROOT.glob("[sv]*/**/*.py"))
    own = {*re.findall(r'"(vkpte\.\w+\.default)"', source), *OPERATORS}
    assert not {name for name in own if name.startswith("vkpte.")} - found


RECORDS = {
    SETTINGS: Settings,
    VISION: Vision,
    speech.OBJECT: speech.SpeechSettings,
    TASK: TaskRecord,
}


def records_of(path):
    if path.suffix == ".conversation":
        return [read_conversation(ByteRange.from_bytes(path.read_bytes()))[0]]
    with Model(path) as model:
        stored = {name: model.data[info.key] for name, info in model.metadata.objects.items()}
        known = RECORDS.keys() & stored.keys()
        return [model.metadata, *(RECORDS[n].from_bytes(stored[n].read()) for n in known)]


def fields_of(value):
    """Each field's name, at any depth, and whether it holds anything."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from fields_of(item)
    elif dataclasses.is_dataclass(value):
        for name, item in vars(value).items():
            yield f"{type(value).__name__}.{name}", item not in (None, [], {})
            yield from fields_of(item)


def test_the_samples_fill_every_field_of_every_record():
    """The campaign damages what is there, so it would never get inside an empty field."""
    found = set(fields_of([records_of(path) for path in campaign.samples()]))
    assert not {name for name, _ in found if (name, True) not in found}
