import re
from pathlib import Path

from serialization.model import Model
from serialization.operator_table import OPERATORS
from tests.damage import campaign

ROOT = Path(__file__).parents[2]


def test_damaged_files_are_refused_or_harmless():
    counts, findings = campaign.run(range(500))
    assert not findings, "\n".join(findings)
    assert all(counts[outcome] for outcome in campaign.GOOD)


def test_the_samples_hold_every_operator_of_vkptes_own():
    found = set()
    for path in campaign.samples():
        with Model(path) as model:
            found |= {call.name for item in model.graphs.values() for call in item.graph.chain}
    source = "".join(path.read_text() for path in ROOT.glob("[sv]*/**/*.py"))
    own = {*re.findall(r'"(vkpte\.\w+\.default)"', source), *OPERATORS}
    assert not {name for name in own if name.startswith("vkpte.")} - found
