"""Write the tables of names that came or went, which `explain` reads: `make releases`.

python scripts/releases [PROJECT...]

Releases are read from pip's index and parsed. Nothing of them is built, run or kept.
"""

import sys
import warnings

from libraries import LIBRARIES
from read import read
from table import Table

from trainwright.explain.releases import FOLDER

warnings.simplefilter("ignore")  # Of old escapes in the files that are parsed.
for library in LIBRARIES:
    if library.project in sys.argv or not sys.argv[1:]:
        text = str(Table(library, list(read(library))))
        (FOLDER / f"{library.project}.txt").write_text(text, encoding="utf-8")
        print(f"{library.project}: {len(text):,} bytes")
