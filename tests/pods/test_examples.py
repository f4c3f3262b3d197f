import pytest

from support.examples import EXAMPLES, EXPECTED, run_example


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(space, name):
    assert run_example(space, name) == EXPECTED[name]
