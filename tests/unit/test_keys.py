"""Keys and fingerprints must mean the same in every process, and tell different things apart."""

from dataclasses import dataclass, field, make_dataclass
from typing import Any

import pydantic
import pytest

from rqlimit import InvalidArguments
from rqlimit._digest import fingerprint
from rqlimit._keys import key_text


@dataclass
class Tenant:
    part: Any
    hidden: Any = field(default=None, repr=False)


class TenantModel(pydantic.BaseModel):
    part: Any


@dataclass
class NamesItself:
    part: Any

    def __str__(self):
        return "acme"


@pytest.mark.parametrize(
    "holder", [Tenant, lambda part: TenantModel(part=part), lambda part: (Tenant([part]),)]
)
@pytest.mark.parametrize("part", [{"a", "b"}, {"a": 1}, object()])
def test_a_key_is_refused_if_any_part_of_its_text_can_differ_between_processes(holder, part):
    assert "acme" in key_text(holder("acme"))
    with pytest.raises(InvalidArguments, match="cannot be a key"):
        key_text(holder(part))


def test_parts_that_are_left_out_of_a_keys_text_do_not_matter():
    assert key_text(NamesItself({"a", "b"})) == "acme"
    assert key_text(Tenant(1, hidden={"a", "b"})) == "Tenant(part=1)"


def test_classes_of_one_name_in_two_modules_make_different_calls():
    shop, bank, shop_again = (make_dataclass("Order", ["id"]) for _ in range(3))
    shop.__module__, bank.__module__, shop_again.__module__ = "shop", "bank", "shop"
    assert fingerprint(shop(1)) == fingerprint(shop_again(1)) != fingerprint(bank(1))
