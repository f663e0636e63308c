"""Draw docs/diagnosis.svg, the README's picture, from a real crash in a container's limits."""

import json
import re
import subprocess
import sys
import tempfile
from io import StringIO
from pathlib import Path

from rich.console import Console
from rich.text import Text

from trainwright.findings import Report
from trainwright.findings.report import coloured, render

REPOSITORY = Path(__file__).parents[1]
WIDTH = 88
COMMAND = ["run", "--nproc-per-node", "4", "train.py"]
JOB = """\
import torch, torch.distributed as dist
from multiprocessing.shared_memory import SharedMemory


def cache_shard(size):
    cache = SharedMemory(create=True, size=size)
    cache.buf[:] = bytes(size)


dist.init_process_group("gloo")
if dist.get_rank() == 2:
    cache_shard(100 << 20)
dist.all_reduce(torch.ones(1))
"""

with tempfile.TemporaryDirectory() as folder:
    (Path(folder) / "train.py").write_text(JOB)
    launcher = [REPOSITORY / "tests/docker-limits", "--", sys.executable, "-m", "trainwright"]
    subprocess.run([*launcher, *COMMAND], cwd=folder, capture_output=True)
    (report,) = Path(folder).glob("trainwright-runs/*/report.json")
    finding = Report.from_dict(json.loads(report.read_text())).findings[0]
    text = render(finding, WIDTH)

console = Console(record=True, width=WIDTH, file=StringIO())
console.print(Text(f"$ trainwright {' '.join(COMMAND)}\n...", "dim"))
console.print(coloured(text))
picture = console.export_svg(title="", unique_id="diagnosis")
without_web_fonts = re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL)
(REPOSITORY / "docs/diagnosis.svg").write_text(without_web_fonts)
