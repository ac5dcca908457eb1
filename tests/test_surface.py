"""What has been released keeps working."""

import pytest

from surface import breaks, released, surface


def test_every_released_name_parameter_and_flag_is_still_there():
    assert breaks(released(), surface()) == []


@pytest.mark.parametrize(
    ("now", "wanted"),
    [
        ("a b= c= * n= seed= more=", []),
        ("a= b= * seed= n=", []),
        ("a b= * n=", ["f lost seed"]),
        ("b= a * n= seed=", ["f no longer begins with a b"]),
        ("a * b= n= seed=", ["f no longer begins with a b"]),
        ("a b= * n seed=", ["f now needs n"]),
        ("a b= * n= seed= more", ["f now needs more"]),
    ],
)
def test_a_break_shows_and_an_addition_does_not(now, wanted):
    assert breaks({"f": ["a", "b=", "*", "n=", "seed="]}, {"f": now.split(), "g": []}) == wanted


def test_a_lost_name_shows():
    assert breaks({"f": []}, {}) == ["f is gone"]
