"""Joins granite-docling's answers about a folder's pages into a Markdown file for each document.

    pip install docling-core
    tpu-mm batch -i pdfs -o pages.jsonl --model ibm-granite/granite-docling-258M \
        --prompt "Convert this page to docling." --no-skip-special-tokens
    python examples/pdfs_to_markdown.py pages.jsonl markdown
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path

from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

parser = argparse.ArgumentParser(description="Writes a Markdown file for each document in a batch job's results.")
parser.add_argument("results", type=Path)
parser.add_argument("folder", type=Path)
arguments = parser.parse_args()

documents = defaultdict(dict)  # each file's name -> a page's number -> its DocTags
for line in arguments.results.read_text().splitlines():
    result = json.loads(line)
    if result["error"]:
        print(f"{result['custom_id']} is left out: {result['error']['message']}", file=sys.stderr)
        continue
    (choice,) = result["response"]["body"]["choices"]
    if choice["finish_reason"] == "length":
        print(f"{result['custom_id']} was cut short", file=sys.stderr)
    name, _, number = result["custom_id"].partition("#page=")
    documents[name][int(number or 1)] = choice["message"]["content"]

for name, pages in documents.items():
    tags = DocTagsDocument.from_doctags_and_image_pairs([pages[number] for number in sorted(pages)], images=None)
    path = arguments.folder / f"{name}.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(DoclingDocument.load_from_doctags(tags).export_to_markdown() + "\n", encoding="utf-8")
    print(path)
