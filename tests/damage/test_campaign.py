from tests.damage import campaign


def test_damaged_files_are_refused_or_harmless():
    counts, findings = campaign.run(range(500))
    assert not findings, "\n".join(findings)
    assert all(counts[outcome] for outcome in campaign.GOOD)
