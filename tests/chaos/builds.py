"""A copy of the package for one run, as it is or with a safeguard cut out."""

import compileall
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]

BREAKS = {
    # The results of a worker whose lease is gone are believed.
    "fencing": [
        (
            "store/lua/exchange.lua",
            '  return { "lost" }\n',
            """  for at = first_success, #ARGV, 2 do
    outcomes.conclude(jobs.get(ARGV[at]) or jobs.salvage(ARGV[at], {}), "s", ARGV[at + 1])
  end
  space.commit()
  return { "lost" }
""",
        ),
        (
            "store/lua/exchange.lua",
            'local reports = require("reports")\n',
            'local outcomes = require("outcomes")\nlocal reports = require("reports")\n',
        ),
    ],
    # A call that arrives twice is taken for a new one.
    "replay": [
        ("store/lua/exchange.lua", 'and "repeat" or', 'and "ok" or'),
        ("store/lua/enqueue.lua", "if tonumber(number) <= tonumber(last_number) then", "if false then"),
    ],
}


def build(folder, broken=None):
    """Programs that run with `-m` in this folder import the copy."""
    package = shutil.copytree(ROOT / "rqlimit", folder / "rqlimit")
    for name, old, new in BREAKS[broken] if broken else ():
        source = (package / name).read_text()
        assert source.count(old) == 1, (
            f"The patch for {broken} does not fit {name}, which must hold {old!r} once."
        )
        (package / name).write_text(source.replace(old, new))
    compileall.compile_dir(package, quiet=1)
