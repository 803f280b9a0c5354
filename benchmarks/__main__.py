"""`python -m benchmarks` is `attnproc bench`, with the same flags and more sections."""

import sys

from attnproc.cli import main
from attnproc.cli.bench import plan
from benchmarks.sections import SECTIONS

plan.SECTIONS.update(SECTIONS)
sys.exit(main(["bench", *sys.argv[1:]]))
