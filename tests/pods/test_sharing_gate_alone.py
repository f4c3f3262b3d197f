"""With only DRAConsumableCapacity on, as the README advises. Placeholders cannot be tainted here."""

import pytest

from support.examples import EXPECTED, run_example
from support.manifests import DRIVER, device_class, request, workload
from support.space import new_space


@pytest.fixture
def space(sharing_only_lab):
    with new_space(sharing_only_lab) as created:
        yield created


@pytest.mark.parametrize("name", ["share", "count", "all", "admin"])
def test_example(space, name):
    assert run_example(space, name) == EXPECTED[name]


def test_a_class_that_tests_only_the_driver_is_refused_with_the_fix_and_blocks_nobody(space):
    careless = device_class(space.name, f'device.driver == "{DRIVER}"')
    space.create(careless, *workload("careless", request(device_class=space.name)))

    assert "add this selector to yours" in space.refusal("careless")
    assert space.run(*workload("careful", request())).nodes == ["/dev/nvidia0"]
