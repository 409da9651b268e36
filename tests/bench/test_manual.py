import re
from pathlib import Path

from samebits.bench.ops import SUITES
from samebits.bench.shapes import SHAPES

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"


def test_the_manual_lists_exactly_the_suites_and_shapes():
    suites, shapes = PAGE.read_text().split("### Suites")[1].split("### Shapes")
    first_cells = "".join(re.findall(r"^\|[^|]*", suites, re.MULTILINE))
    assert sorted(re.findall(r"`(.+?)`", first_cells)) == sorted(SUITES)
    assert sorted(re.findall(r"`(\w[\w.-]*)`", shapes)) == sorted(SHAPES)
