from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_gpu_driver.model.quantity import parse_quantity


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("4Gi", 4 << 30),
        ("4G", 4 * 10**9),
        ("4e9", 4 * 10**9),
        ("4E3", 4000),
        ("4E", 4 * 10**18),
        ("1Ei", 1 << 60),
        ("1.5Ki", 1536),
        ("500m", Fraction(1, 2)),
        ("5e-1", Fraction(1, 2)),
        ("1n", Fraction(1, 10**9)),
        (".5k", 500),
        ("+2.", 2),
        ("-1Mi", -(1 << 20)),
        ("0", 0),
    ],
)
def test_every_spelling(text, amount):
    assert parse_quantity(text) == amount


@pytest.mark.parametrize(
    "text", ["", "Gi", "4GB", "4gi", "4K", "4 Gi", "4Gi\n", "1e9999999", "1/2", "1_0", "٤"]
)
def test_what_is_not_a_quantity(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)


@given(st.integers(0, 2**53))
def test_respelling_keeps_the_amount(number):
    assert parse_quantity(f"{number * 1024}Mi") == parse_quantity(f"{number}Gi") == number << 30
