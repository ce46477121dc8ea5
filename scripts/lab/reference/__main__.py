"""Write the generated pages of docs/reference."""

from lab.processes import ROOT
from lab.reference import PAGES

for name, page in PAGES.items():
    (ROOT / "docs/reference" / name).write_text(page())
