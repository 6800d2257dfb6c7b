import re

import pytest

from rqlimit.store.text import quote, quote_key, unquote


@pytest.mark.parametrize("key", ["", "a.example:80", "me@x-y_z", "a b", "a|b=c/d~*#%", "é", "a\n", "x" * 160])
def test_a_short_key_is_quoted_like_any_text(key):
    assert quote_key(key) == quote(key)
    assert re.fullmatch(r"[\w.:@%-]*", quote_key(key), re.ASCII)
    assert unquote(quote_key(key)) == key


@pytest.mark.parametrize("start", ["x" * 160, " " * 54])
def test_long_keys_are_shortened_and_stay_apart(start):
    one, other = quote_key(start + "a"), quote_key(start + "b")
    assert one != other
    assert len(one) <= 160
