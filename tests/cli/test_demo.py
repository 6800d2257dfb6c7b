import re

import pytest


@pytest.mark.parametrize("server", ["real", "fakeredis"])
def test_the_demo_says_which_server_it_uses_and_what_the_api_saw(project, server, request):
    if server == "real":
        request.getfixturevalue("needs_server_binary")
    run = project.cli("demo", "--jobs", 40, **({"PATH": ""} if server == "fakeredis" else {}))
    assert run.returncode == 0, run.stderr
    assert ("fakeredis" in run.stdout) == (server == "fakeredis")
    limit, seen = map(int, re.search(r"at once for a tenant\s+(\d+)\s+(\d+)", run.stdout).groups())
    assert 0 < seen <= limit == 3
    assert re.search(r"refused with 429\s+0", run.stdout)
