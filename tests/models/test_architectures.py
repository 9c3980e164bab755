import pytest

from tests.models.apart import check_model
from tests.models.architectures import QUICK, SLOW, build


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)])
def test_architecture(name, tmp_path):
    check_model(tmp_path, *build(name))
