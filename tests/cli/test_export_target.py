import pytest

pytestmark = pytest.mark.usefixtures("folder")


def test_the_stock_target(vkpte, assert_runs):
    usual = vkpte("export", "base.pt2", "-o", "m.pte")
    (advice,) = [line for line in usual.out.splitlines() if "C++" in line]
    assert "needs target='stock'" in advice
    stops = vkpte("export", "base.pt2", "-o", "m.pte", "--json").json["stock"]["stops"]
    assert "vkpte.aten.relu.default" in [calls["operator"] for calls in stops]
    options = "-o", "m.pte", "--target", "stock", "--json"
    fast = vkpte("export", "base.pt2", *options, "--fast-math").json["stock"]
    assert [calls["operator"] for calls in fast["differences"]] == ["aten.relu.default"]
    exact = vkpte("export", "base.pt2", *options).json["stock"]
    assert exact == {"runs": True, "stops": [], "differences": []}
    assert_runs("m.pte", "base.npy")
    assert vkpte("compare", "base.pt2", "m.pte", "--inputs", "in.npz").status == 0


def test_an_unknown_target_is_refused_before_loading(vkpte):
    result = vkpte("export", "absent.pt2", "-o", "m.pte", "--target", "phone")
    assert result.status != 0
    assert "use 'shim' or 'stock'" in result.err
