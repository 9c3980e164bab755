"""Ways to damage a sample's files. Each takes a random generator and returns the new contents."""

import dataclasses
import hashlib
import io
import json
import math
import struct
from functools import cached_property
from unittest import mock

from runtime_shim.compiler.operators import OPERATORS
from serialization import ByteRange
from serialization.extras.conversation import read_conversation, write_conversation
from serialization.extras.metadata import METADATA_KEY, METADATA_PREFIX, Metadata
from serialization.io.flatbuffer import Reader
from serialization.model import Model
from serialization.pte.writer import rewrite_pte
from serialization.segments import Entry
from serialization.vk.delegate_blob import write_delegate
from serialization.vk.graph import DoubleList, IntList, SymInt, ValueList, VkDataType, VkTensor

_SMALL = [0, 1, 2, 3, 4, 7, -1, -2, -9]
_LARGE = [255, 65536, 2**31 - 1, 2**31, -(2**31), 2**32 - 1, 2**40, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -1.0, 1e-30, 1e300, math.inf, -math.inf, math.nan]


class Victim:
    sealed = True

    def __init__(self, *paths):
        self.files = [path.read_bytes() for path in paths if path.exists()]

    def accidents(self):
        """The mutations that a digest must catch."""
        return [self.flip_a_bit, self.truncate, self.overwrite_a_block]

    def flip_a_bit(self, random):
        files = [bytearray(item) for item in self.files]
        file = random.choice(files)
        file[random.randrange(len(file))] ^= 1 << random.randrange(8)
        return files

    def truncate(self, random):
        files, at = list(self.files), random.randrange(len(self.files))
        files[at] = files[at][: random.randrange(len(files[at]))]
        return files

    def overwrite_a_block(self, random):
        files = [bytearray(item) for item in self.files]
        file, size = random.choice(files), random.randint(1, 200)
        source, target = (random.randrange(len(file) - size) for _ in range(2))
        file[target : target + size] = random.choice([file[source : source + size], bytes(size)])
        return files


class ConversationVictim(Victim):
    def rewrites(self):
        """The mutations that give a well-formed file which says something else."""
        return [self.change_the_record]

    def change_the_record(self, random):
        record, buffers = read_conversation(ByteRange.from_bytes(self.files[0]))
        content = _changed_text(random, record.to_bytes())
        with mock.patch.object(record, "to_bytes", return_value=content):
            write_conversation(file := io.BytesIO(), record, (b.read() for b in buffers.values()))
        return [file.getvalue()]


class ModelVictim(Victim):
    def __init__(self, path):
        super().__init__(path, path.with_suffix(".ptd"))

    def accidents(self):
        return [*super().accidents(), *[self.change_fields] * 3]

    def rewrites(self):
        model = self._model()
        has_metadata = METADATA_KEY in model.program.named_data
        found = [self.change_a_graph, self.change_metadata if has_metadata else self.change_remarks]
        names = model.metadata.objects
        found += [self.change_a_record] * 4 * any(name.endswith(".json") for name in names)
        return found + [self.change_an_object] * any(not name.endswith(".json") for name in names)

    def _model(self):
        return Model(self.files[0], self.files[1:], verify=False)

    @cached_property
    def sealed(self):
        return self._model().metadata.sealed

    @cached_property
    def fields(self):
        """Every number that the readers look at: its file, offset and size."""
        found, number, numbers = set(), Reader.number, Reader.numbers

        def note(reader, code, position):
            file = int(reader.data[4:6] == b"FT")
            found.add((file, reader.source.offset + position, struct.calcsize(code)))

        def note_one(reader, code, position):
            note(reader, code, position)
            return number(reader, code, position)

        def note_all(reader, code, position):
            items = numbers(reader, code, position)
            for at in range(len(items)):
                note(reader, code, position + 4 + at * struct.calcsize(code))
            return items

        with mock.patch.multiple(Reader, number=note_one, numbers=note_all):
            model = self._model()
        headers = [(file, 8) for file in range(len(self.files))]
        headers += [(0, blob.offset) for blob in model.graphs]
        found.update((file, at + step, 2) for file, at in headers for step in range(0, 40, 2))
        return sorted(found)

    def change_fields(self, random):
        files = [bytearray(item) for item in self.files]
        for file, at, size in random.sample(self.fields, random.choice([1, 1, 2, 3])):
            old = int.from_bytes(files[file][at : at + size], "little")
            new = _number(random, old) % 256**size
            files[file][at : at + size] = new.to_bytes(size, "little")
        return files

    def change_a_graph(self, random):
        def change(graph):
            for _ in range(random.choice([1, 1, 2])):
                random.choice([_change_value, _change_value, _change_call])(random, graph)

        return self._with_graph(random, change)

    def change_remarks(self, random):
        """The partitioner keeps its metadata in its delegates."""

        def change(graph):
            for at, value in enumerate(graph.values):
                if isinstance(value, str) and value.startswith(METADATA_PREFIX):
                    content = _changed_text(random, value.removeprefix(METADATA_PREFIX))
                    graph.values[at] = METADATA_PREFIX + content.decode()

        return self._with_graph(random, change)

    def change_metadata(self, random):
        model = self._model()
        content = _changed_text(random, _unsealed(model.metadata))
        return self._rewritten(model, {METADATA_KEY: content})

    def change_a_record(self, random):
        return self._with_object(random, True, lambda content: _changed_text(random, content))

    def change_an_object(self, random):
        """One that is not JSON, such as a chat template or the lengths of a head's rows."""

        def change(content):
            at = random.randrange(len(content))
            middle = random.choice([b"", b"\xff" * 4, content[at : at + 9] * 2])
            return content[:at] + middle + content[at + random.choice([1, 4, len(content)]) :]

        return self._with_object(random, False, change)

    def _with_graph(self, random, change):
        model = self._model()
        delegates = [item for m in model.program.methods.values() for item in m.delegates]
        delegate = random.choice(delegates)
        change((source := model.graphs[delegate.blob]).graph)
        blob = Entry.of("", write_delegate(source.graph, source.inline.read()))
        return self._rewritten(model, {}, {delegate.segment: blob})

    def _with_object(self, random, is_json, change):
        """The changed object is stored under its right key."""
        model = self._model()
        objects = model.metadata.objects.items()
        info = random.choice([each for name, each in objects if name.endswith(".json") == is_json])
        content = change(model.data[info.key].read())
        info.key = hashlib.sha256(content).hexdigest()
        return self._rewritten(model, {info.key: content})

    def _rewritten(self, model, objects, segments=None):
        named = dict(model.program.named_data)
        if METADATA_KEY in named:
            named[METADATA_KEY] = _unsealed(model.metadata)
        entries = [Entry.of(key, content) for key, content in (named | objects).items()]
        # The writer would refuse damaged metadata.
        with mock.patch.object(Metadata, "from_bytes", return_value=Metadata()):
            rewrite_pte(file := io.BytesIO(), model.program, entries, segments or {})
        return [file.getvalue(), *self.files[1:]]


def _unsealed(metadata):
    return dataclasses.replace(metadata, sealed=False).to_bytes()


def _changed_text(random, text):
    return json.dumps(_change_json(random, json.loads(text))).encode()


def _change_json(random, value, deeper=1.0):
    match value:
        case dict() if value and random.random() < deeper:
            key = random.choice(sorted(value))
            if random.random() < 0.1:
                return {name: item for name, item in value.items() if name != key}
            return value | {key: _change_json(random, value[key], 0.9)}
        case list() if random.random() < deeper:
            return list(_changed(random, value, lambda old: _change_json(random, old, 0.9)))
        case bool() if random.random() < 0.9:
            return not value
        case int() if random.random() < 0.9:
            return _number(random, value)
        case float() if random.random() < 0.9:
            return random.choice(_FLOATS)
        case str() if random.random() < 0.9:
            at = random.randrange(len(value) + 1)
            return value[:at] + random.choice(["", "0", "(", " ** 99999", value[at + 1 :]])
    return random.choice([None, True, 1, -1, 0.5, "", "x", [], [0], {}])


def _number(random, old):
    nearby = [old + 1, old - 1, old + 4, old * 2, old ^ 1 << random.randrange(32)]
    return random.choice(random.choice([_SMALL, nearby, nearby, _LARGE]))


def _signed(random, old):
    return (_number(random, old) + 2**63) % 2**64 - 2**63


def _changed(random, items, change):
    """One item changed, dropped or repeated, or two swapped."""
    items = list(items) or [1]
    at, other = (random.randrange(len(items)) for _ in range(2))
    match random.randrange(6):
        case 0:
            del items[at]
        case 1:
            items.insert(at, items[other])
        case 2:
            items[at], items[other] = items[other], items[at]
        case _:
            items[at] = change(items[at])
    return tuple(items)


def _change_value(random, graph):
    at = random.randrange(len(graph.values))
    match value := graph.values[at]:
        case VkTensor() if random.random() < 0.3:
            field = random.choice(["datatype", "datatype", "staging_datatype"])
            value = dataclasses.replace(value, **{field: random.choice(list(VkDataType))})
        case VkTensor():
            dims = _changed(random, value.dims, lambda old: _number(random, old) % 2**32)
            value = dataclasses.replace(value, dims=dims)
        case IntList():
            value = IntList(_changed(random, value.items, lambda old: _signed(random, old)))
        case DoubleList():
            value = DoubleList(_changed(random, value.items, lambda _: random.choice(_FLOATS)))
        case ValueList():
            value = ValueList(_changed(random, value.items, lambda _: _any_value(random, graph)))
        case bool():
            value = not value
        case int() if random.random() < 0.9:
            value = _signed(random, value)
        case float() if random.random() < 0.9:
            value = random.choice(_FLOATS)
        case _:
            value = random.choice([None, True, 1, 0.5, "", "max", SymInt(3), *graph.values])
    graph.values[at] = value


def _change_call(random, graph):
    at = random.randrange(len(graph.chain))
    call = graph.chain[at]
    match random.randrange(5):
        case 0:
            graph.chain[at] = dataclasses.replace(call, name=random.choice(sorted(OPERATORS)))
        case 1:
            graph.chain[:] = _changed(random, graph.chain, lambda same: same) or [call]
        case 2:
            ids = random.choice([graph.input_ids, graph.output_ids])
            ids[:] = _changed(random, ids, lambda _: _any_value(random, graph))
        case _:
            args = _changed(random, call.args, lambda _: _any_value(random, graph))
            graph.chain[at] = dataclasses.replace(call, args=args)


def _any_value(random, graph):
    return random.randrange(len(graph.values))
