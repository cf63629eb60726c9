"""A PDF or a TIFF file to one Markdown file: pdf_to_markdown.py report.pdf report.md [MODEL]"""

import sys
from pathlib import Path

from tercet import LLM, document_blocks

LEFT_OUT = {"Page-header", "Page-footer"}  # they repeat on every page

if len(sys.argv) not in (3, 4):
    sys.exit(__doc__)
model = sys.argv[3] if len(sys.argv) == 4 else "nvidia/NVIDIA-Nemotron-Parse-v1.1"

with LLM(model) as llm, Path(sys.argv[2]).open("w", encoding="utf-8") as markdown:
    for result in llm.read_pages(sys.argv[1]):
        markdown.write(f"<!-- page {result.index + 1} -->\n\n")
        for block in document_blocks(result):
            if block.text and block.kind not in LEFT_OUT:
                markdown.write(f"{block.text}\n\n")
        if result.outputs[0].finish_reason == "length":
            print(f"The end of page {result.index + 1} was cut off.", file=sys.stderr)
