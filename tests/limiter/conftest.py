import pytest

from support.tenants import Node


@pytest.fixture
def node(tmp_path):
    created = Node(tmp_path)
    yield created
    created.close()
